"""Counts a loss that depends on weights alone, such as a regularizer, once in a pass."""

from contextvars import ContextVar

# What has been counted so far, by id. Holding the objects keeps their ids unique.
Counted = dict[int, object]

# Set while a layer's `forward` hook runs. None means that everything has been counted elsewhere.
COUNTED: ContextVar[Counted | None] = ContextVar("counted")


def counts_now(owner: object) -> bool:
    """Return whether the running `forward` hook is the first of its pass to ask about `owner`.

    A chain may run one layer twice, or two layers that share a weight. Ask before adding a loss that does
    not depend on the inputs, and leave it out if the answer is False.

    Args:
        owner: What the loss belongs to, such as a weight with a regularizer.
    """
    counted = COUNTED.get({})
    if counted is None or id(owner) in counted:
        return False
    counted[id(owner)] = owner
    return True
