import importlib

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax
from support.networks import needing

import crossgrad as cg
from crossgrad._training import losses

rng = np.random.default_rng(0)
LOGITS, LABELS = rng.normal(size=(2, 3, 4)), rng.integers(4, size=(2, 3))
SOFT = rng.dirichlet(np.ones(4), size=(2, 3))


@pytest.fixture(params=["as a small array", "as a large array"])
def either_way(request, monkeypatch):
    """Run a test in NumPy, and again in the array's own framework."""
    if request.param == "as a large array":
        monkeypatch.setattr(losses, "_SMALL", 0)


@pytest.mark.parametrize(
    ("loss", "targets", "reference"),
    [
        (cg.cross_entropy, LABELS, lambda z: -(log_softmax(z, -1) * np.eye(4)[LABELS]).sum(-1).mean()),
        (cg.cross_entropy, SOFT, lambda z: -(log_softmax(z, -1) * SOFT).sum(-1).mean()),
        (cg.mean_squared_error, SOFT, lambda z: ((z - SOFT) ** 2).mean()),
    ],
)
def test_a_loss_and_its_gradient_match_scipy(loss, targets, reference):
    value, gradient = loss(LOGITS, targets)
    assert value == pytest.approx(reference(LOGITS))
    numeric = approx_fprime(LOGITS.ravel(), lambda z: reference(z.reshape(LOGITS.shape)))
    np.testing.assert_allclose(gradient.ravel(), numeric, atol=1e-6)


@pytest.mark.parametrize("labels", [[1], [[0, 1, 0]]])
def test_extreme_and_masked_logits_stay_finite(labels):
    value, gradient = cg.cross_entropy(np.array([[1e4, -1e4, -np.inf]], "f"), labels)
    assert (value, gradient.tolist()) == (2e4, [[1, -1, 0]])


@pytest.mark.parametrize("framework", [needing(name) for name in ("torch", "tensorflow", "mxnet", "jax")])
@pytest.mark.usefixtures("either_way")
def test_the_gradient_is_the_kind_of_array_that_went_in(framework):
    logits = cg.convert(LOGITS.astype("f"), framework)
    gradient = cg.cross_entropy(logits, LABELS)[1]
    assert (type(gradient), gradient.dtype) == (type(logits), logits.dtype)
    np.testing.assert_allclose(cg.convert(gradient, "numpy"), cg.cross_entropy(LOGITS, LABELS)[1], atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "targets", "message"),
    [
        (cg.cross_entropy, LABELS - 9, "from 0 to 3"),
        (cg.cross_entropy, LABELS + 0.5, "whole numbers"),
        (cg.cross_entropy, LABELS[0], r"shape \(2, 3\)"),
        (cg.mean_squared_error, SOFT[0], "broadcasting"),
    ],
)
def test_targets_that_do_not_fit_are_refused(loss, targets, message):
    with pytest.raises(cg.ArgumentError, match=message):
        loss(LOGITS, targets)


def test_a_single_class_is_refused():
    with pytest.raises(cg.ShapeError, match="one class"):
        cg.cross_entropy(np.ones((3, 1)), np.ones((3, 1)))


FRAMEWORKS = [needing(name) for name in ("numpy", "torch", "tensorflow", "mxnet", "jax")]


def in_torch(logits, labels, **options):
    import torch

    rows = torch.tensor(logits.reshape(-1, logits.shape[-1]), requires_grad=True)
    loss = torch.nn.functional.cross_entropy(rows, torch.tensor(labels).flatten(), **options)
    loss.backward()
    return loss.item(), rows.grad.numpy().reshape(logits.shape)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("labels", "ignored"),
    [([[1, -100, 3], [-100, 0, 0]], -100), ([[1, 0, 3], [2, 0, 0]], 0), (LABELS, 7), (np.full((2, 3), 2), 2)],
)
@pytest.mark.usefixtures("either_way")
def test_ignore_index_is_torchs(framework, labels, ignored):
    logits, labels = LOGITS.astype("f"), np.array(labels)
    given = cg.convert((logits, labels.astype("i4")), framework)
    value, gradient = cg.cross_entropy(*given, ignore_index=ignored)
    expected_value, expected_gradient = in_torch(logits, labels, ignore_index=ignored)
    assert value == pytest.approx(expected_value, rel=1e-6, nan_ok=True)
    np.testing.assert_allclose(cg.convert(gradient, "numpy"), expected_gradient, atol=1e-7, equal_nan=False)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.usefixtures("either_way")
def test_masked_classes_and_ignored_rows_may_hold_anything(framework):
    logits = np.array([[1e4, -1e4, -np.inf], [np.nan, 0, 0], [-np.inf] * 3], "f")
    for rows, labels in ((logits, [1, -1, -1]), (logits[:1], [1]), (logits[:1], [[0, 1, 0]])):
        value, gradient = cg.cross_entropy(cg.convert(rows, framework), labels, ignore_index=-1)
        assert value == 2e4
        assert cg.convert(gradient, "numpy").tolist() == [[1, -1, 0], [0, 0, 0], [0, 0, 0]][: len(rows)]


@pytest.mark.parametrize(
    ("labels", "ignored", "message"),
    [
        (LABELS - 100, None, "pass ignore_index=-"),
        ([[0, -1, 1]] * 2, -100, "found -1$"),
        (np.full((2, 3), 156, "u1"), -100, "found 156"),
        (SOFT, 0, "needs class numbers"),
        (LABELS, "-100", "whole number"),
        (LABELS, True, "whole number"),
    ],
)
def test_a_wrong_ignore_index_is_refused(labels, ignored, message):
    with pytest.raises(cg.CrossgradError, match=message):
        cg.cross_entropy(LOGITS, labels, ignore_index=ignored)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.usefixtures("either_way")
def test_every_framework_gives_the_same_losses_for_any_rank(framework, dtype):
    def expected(z, y):
        return (z - y) ** 2, 2 * (z - y) / z.size

    for index in (..., 0, (0, 0), (0, 0, 0)):
        z, y = np.asarray(300 * LOGITS[index], dtype), np.asarray(SOFT[index])  # squares overflow float16
        given = cg.convert(z, framework)
        value, gradient = cg.mean_squared_error(given, y)
        squares, expected_gradient = expected(z.astype("d"), y)
        assert (type(gradient), gradient.dtype, gradient.shape) == (type(given), given.dtype, given.shape)
        assert value == pytest.approx(squares.mean(), rel=1e-5)
        np.testing.assert_allclose(cg.convert(gradient, "numpy"), expected_gradient, rtol=1e-3)
    z = LOGITS[0, 0].astype(dtype)
    for targets, weights in ((2, np.eye(4)[2]), (SOFT[0, 0], SOFT[0, 0])):
        value, gradient = cg.cross_entropy(cg.convert(z, framework), targets)
        logs = log_softmax(z.astype("d"))
        assert value == pytest.approx(-(logs * weights).sum(), rel=1e-5)
        np.testing.assert_allclose(cg.convert(gradient, "numpy"), np.exp(logs) - weights, atol=1e-3)


@pytest.mark.needs("torch")
def test_only_labels_and_partial_sums_leave_the_device_and_no_graph_is_kept(monkeypatch):
    import torch

    from crossgrad._kernel.discovery import get_framework
    from crossgrad._kernel.loading import hooks_of
    from crossgrad_torch._arrays import TorchDeviceArray

    fetched = []

    class Watched(TorchDeviceArray):
        def to_numpy(self):
            fetched.append(self.array.numel())
            return super().to_numpy()

    def as_on_a_device(tensors):
        return [Watched(tensor.detach()) for tensor in tensors]

    monkeypatch.setattr(hooks_of(get_framework("torch")), "convert_outputs", as_on_a_device)
    logits = torch.tensor(LOGITS, requires_grad=True)
    for loss, targets in (
        (cg.cross_entropy, LABELS),
        (cg.cross_entropy, SOFT),
        (cg.mean_squared_error, SOFT),
    ):
        value, gradient = loss(logits, torch.tensor(targets))
        assert value == pytest.approx(loss(LOGITS, targets)[0])
        assert not gradient.requires_grad
    assert max(fetched) == LABELS.size


@pytest.mark.needs("jax")
def test_only_a_large_array_on_a_cpu_costs_a_compilation():
    losses._runner.cache_clear()
    for rows, compilations in ((3, 0), (256, 0), (257, 1)):
        logits = cg.convert(np.zeros((rows, 256), "f"), "jax")
        assert cg.cross_entropy(logits, np.zeros(rows, int))[0] == pytest.approx(np.log(256))
        assert losses._runner.cache_info().misses == compilations


def test_long_rows_in_any_memory_order_keep_their_digits():
    output = np.full((1_000_000, 2), 0.1, "f").T
    assert cg.mean_squared_error(output, np.zeros_like(output))[0] == pytest.approx(0.01, rel=1e-5)


@pytest.mark.parametrize("framework", [needing("jax"), needing("tensorflow")])
def test_a_loss_of_a_large_constant_while_its_framework_traces(framework):
    constant, losses = cg.convert(np.full((300, 300), 3, "f"), framework), []

    def traced(x):
        losses.append(cg.mean_squared_error(constant, np.ones((300, 300)))[0])
        return x

    module = importlib.import_module(framework)
    (module.jit(traced) if framework == "jax" else module.function(traced, autograph=False))(constant)
    assert losses == [4]
