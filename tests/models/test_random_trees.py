"""Random trees of combinators, across frameworks, train as the same network does in torch alone."""

from fnmatch import fnmatchcase

import numpy as np
import pytest
from support.networks import needing
from support.trees import Tree, leaves, nested

import crossgrad as cg

SETS = [
    needing(*names, values=[names])
    for names in (
        ("numpy", "torch", "tensorflow", "jax", "mxnet"),
        ("numpy", "torch", "tensorflow", "jax", "thinc"),
    )
]
MAX_NORM = 0.3
pytestmark = pytest.mark.filterwarnings("ignore:The group .* an earlier pattern")  # they overlap by chance


def assert_close(found, expected):
    np.testing.assert_allclose(cg.convert(found, "numpy"), expected.detach(), atol=3e-5)


def random_groups(names, rng):
    """Return settings for one weight, for some subtree and for one kind of weight, which may overlap."""
    one, in_subtree, of_kind = map(str, rng.choice(names, 3))
    subtree = ".".join(in_subtree.split(".")[: rng.integers(1, 3)])
    groups = [
        (one, {"lr": 0.01, "weight_decay": 0.5}),
        (f"{subtree}*", {"lr": lambda step: 0.1 / (1 + step)}),
        (f"*.{of_kind.rpartition('.')[2]}", {"weight_decay": 0.0}),
    ]
    return dict(groups[index] for index in rng.permutation(3))


def assert_trains_like_its_twin(tree, adam, caller):
    """Return how many steps were clipped."""
    import torch

    model, weights = tree.model, tree.twin_weights()
    assert list(weights) == list(model.get_params())
    parameters = [weight for weight, _ in weights.values()]
    groups = random_groups(list(weights), tree.rng)
    shared = {"weight_decay": 0.1, "max_grad_norm": MAX_NORM, "groups": groups}
    twin_groups = [{"params": [weight]} for weight in parameters]
    if adam:
        # Adam multiplies the rounding error of a gradient near zero by the learning rate over epsilon.
        optimizer, reference = cg.Adam(0.05, eps=1e-2, **shared), torch.optim.Adam(twin_groups, eps=1e-2)
    else:
        optimizer, reference = cg.SGD(0.05, 0.9, **shared), torch.optim.SGD(twin_groups, momentum=0.9)
    clipped = 0
    for step in range(3):
        X = tree.inputs(batch=3)
        x = nested(lambda array: torch.tensor(array, requires_grad=True), X)
        expected = tree.twin(x)
        dY = nested(lambda y: tree.rng.normal(size=y.shape).astype("f"), expected)
        nested(assert_close, model.predict(X), expected)
        Y, backprop = model.begin_update(cg.convert(X, caller))
        dX = backprop(dY)
        model.finish_update(optimizer)

        reference.zero_grad()
        torch.autograd.backward(leaves(expected), leaves(cg.convert(dY, "torch")))
        clipped += torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM) > MAX_NORM
        for (name, (weight, _)), group in zip(weights.items(), reference.param_groups, strict=True):
            own = next((own for pattern, own in groups.items() if fnmatchcase(name, pattern)), {})
            rate = own.get("lr", 0.05)
            group["lr"] = rate(step) if callable(rate) else rate
            weight.data *= 1 - group["lr"] * own.get("weight_decay", 0.1)
        reference.step()
        nested(assert_close, Y, expected)
        nested(assert_close, dX, nested(lambda each: each.grad, x))
    for name, found in model.get_params().items():
        weight, is_transposed = weights[name]
        assert_close(found.T if is_transposed else found, weight)
    return clipped


@pytest.mark.parametrize("frameworks", SETS)
def test_any_tree_trains_like_torch_alone(frameworks):
    kinds, clipped, has_shared_layers = set(), 0, False
    for seed in range(16):
        tree = Tree(seed, frameworks)
        clipped += assert_trains_like_its_twin(tree, seed % 2, caller=frameworks[seed % len(frameworks)])
        kinds |= tree.kinds
        has_shared_layers |= tree.uses > len(tree.twins)
    assert kinds == {"chain", "residual", "branch", "concatenate", "parallel"}
    assert clipped
    assert has_shared_layers
