"""The shared optimizers. They hold settings only: their state is kept with each weight."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .._kernel.errors import CrossgradWarning, with_context
from .._kernel.rules import AdamRule, SGDRule
from .groups import Groups, checked_settings
from .settings import checked_flag, checked_number

LearningRate = float | Callable[[int], float]
GroupSettings = Mapping[str, Mapping[str, LearningRate]]
Rates = dict[str | None, tuple[float, float]]


class Averages:
    """The moving averages that an optimizer keeps. Pass it to `model.use_params`."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self.optimizer = optimizer


class Optimizer:
    """What `SGD` and `Adam` share. `lr`, `weight_decay` and `max_grad_norm` may be set between steps."""

    _groups = Groups({})  # an optimizer that was pickled before there were groups has none of its own

    def __init__(
        self,
        rule: SGDRule | AdamRule,
        lr: LearningRate,
        weight_decay: float,
        max_grad_norm: float | None,
        averages: bool,
        groups: GroupSettings | None = None,
    ) -> None:
        self.rule = rule
        self.lr = lr if callable(lr) else checked_number("lr", lr)
        self.weight_decay = checked_number("weight_decay", weight_decay)
        if max_grad_norm is not None:
            max_grad_norm = checked_number("max_grad_norm", max_grad_norm, positive=True)
        self.max_grad_norm = max_grad_norm
        self.keeps_averages = checked_flag("averages", averages)
        self.groups = groups
        self.has_state = False

    @property
    def averages(self) -> Averages:
        """Each weight's moving average, for `model.use_params`. Needs `averages=True`."""
        return Averages(self)

    @property
    def groups(self) -> Groups:
        """Each pattern's settings. Between steps, edit a pattern's settings or assign new groups."""
        return self._groups

    @groups.setter
    def groups(self, groups: GroupSettings | None) -> None:
        self._groups = Groups({} if groups is None else groups)

    def learning_rate(self, t: int) -> float:
        """Return the learning rate of step `t`, for the weights whose group sets none."""
        return _rate_at(t, self.lr, whose="")

    def __getstate__(self) -> dict[str, Any]:
        if self.has_state:
            warnings.warn(
                "A copied or pickled optimizer has the same settings and starts with fresh state. "
                "To keep moments and averages, use model.to_bytes(optimizer=optimizer).",
                CrossgradWarning,
                stacklevel=2,
            )
        return vars(self) | {"has_state": False}

    def __repr__(self) -> str:
        settings = {"lr": self.lr, **vars(self.rule), "weight_decay": self.weight_decay}
        settings |= {"max_grad_norm": self.max_grad_norm, "averages": self.keeps_averages}
        if self.groups:
            settings["groups"] = self.groups
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


def _rate_at(t: int, lr: LearningRate, whose: str) -> float:
    if type(lr) is float and lr > 0:
        return lr
    if not callable(lr):
        return checked_number(f"lr{whose}", lr)  # the user may have set it since
    try:
        value = lr(t)
    except Exception as error:
        raise with_context(error, f"the learning-rate schedule{whose} failed at step {t}") from error
    return checked_number(f"the learning rate{whose} at step {t}", value)


def rates_at(optimizer: Optimizer, t: int) -> Rates:
    """Return the learning rate and weight decay of step `t` for each pattern, and under None for the rest."""
    lr, weight_decay = optimizer.learning_rate(t), optimizer.weight_decay
    if type(weight_decay) is not float or weight_decay < 0:  # the user has set it since
        weight_decay = checked_number("weight_decay", weight_decay)
    rates: Rates = {None: (lr, weight_decay)}
    for pattern in optimizer.groups:
        own = checked_settings(pattern, optimizer.groups[pattern])
        own_lr = _rate_at(t, own["lr"], whose=f" of group {pattern!r}") if "lr" in own else lr
        rates[pattern] = own_lr, own.get("weight_decay", weight_decay)
    return rates


class SGD(Optimizer):
    """Stochastic gradient descent, as torch's, in every framework.

    Args:
        lr: The learning rate, or a function from the step, counted from 0, to it.
        momentum: The decay of the running sum of gradients.
        weight_decay: Each step first multiplies the weight by `1 - lr * weight_decay`.
        max_grad_norm: Clip gradients to this norm, taken over the whole model.
        averages: Keep a moving average of each weight, in `averages`.
        groups: Another `lr` or `weight_decay` for some weights, as `{pattern: settings}`. Patterns are
            `fnmatch`'s, over the names in `get_params()`, and the first that matches a weight counts.

    Examples:
        >>> optimizer = cg.SGD(lambda step: 0.1 * 0.5**step, momentum=0.9)
        >>> optimizer.learning_rate(2)
        0.025
    """

    def __init__(
        self,
        lr: LearningRate,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        averages: bool = False,
        groups: GroupSettings | None = None,
    ) -> None:
        rule = SGDRule(checked_number("momentum", momentum))
        super().__init__(rule, lr, weight_decay, max_grad_norm, averages, groups)


class Adam(Optimizer):
    """Adam, as torch's, in every framework. With `weight_decay` it is AdamW.

    Args:
        lr: The learning rate, or a function from the step, counted from 0, to it.
        beta1: The decay of the gradient's mean.
        beta2: The decay of the gradient's square.
        eps: Added to the root of the corrected second moment.
        weight_decay: Each step first multiplies the weight by `1 - lr * weight_decay`.
        max_grad_norm: Clip gradients to this norm, taken over the whole model.
        averages: Keep a moving average of each weight, in `averages`.
        groups: Another `lr` or `weight_decay` for some weights, as `{pattern: settings}`. Patterns are
            `fnmatch`'s, over the names in `get_params()`, and the first that matches a weight counts.

    Examples:
        Adam's first step moves each weight by the learning rate.

        >>> model = cg.Linear(1, n_in=2)
        >>> Y, backprop = model.begin_update(np.ones((1, 2)))
        >>> dX = backprop(np.full((1, 1), 50.0))
        >>> model.finish_update(cg.Adam(0.25))
        >>> round(model.get_params()["bias"].item(), 4)
        -0.25
    """

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        averages: bool = False,
        groups: GroupSettings | None = None,
    ) -> None:
        rule = AdamRule(
            checked_number("beta1", beta1, below=1),
            checked_number("beta2", beta2, below=1),
            checked_number("eps", eps),
        )
        super().__init__(rule, lr, weight_decay, max_grad_norm, averages, groups)
