import pickle

import numpy as np
import pytest

import crossgrad as cg
from crossgrad.testing.ops import CASES, OpsConformance
from crossgrad_mxnet import import_mxnet


class TestOps(OpsConformance):
    framework = "mxnet"


class TestOpsInFloat32(OpsConformance):
    """float32 runs on other kernels (oneDNN's) than float64."""

    framework = "mxnet"
    float64 = False


mx = import_mxnet()
ops = cg.get_ops("mxnet")


def test_a_0d_result_works_with_classic_operators_and_the_tape():
    w, scale = ops.variable([1.0, 2.0]), ops.variable(3.0)
    with mx.autograd.record():
        loss = 1 - ops.sum(w * w) * scale / 2
        spread = mx.nd.exp(loss) * w
    assert (loss.shape, spread.shape, float(loss)) == ((), (2,), -6.5)
    loss.backward()
    assert (w.grad.asnumpy().tolist(), scale.grad.asnumpy().tolist()) == ([-3, -6], -2.5)
    assert cg.convert(loss, "numpy").shape == pickle.loads(pickle.dumps(loss)).shape == ()


def test_a_converted_0d_array_and_a_0d_weight():
    x = cg.convert(np.asarray(2, "f"), "mxnet")
    assert ops.to_numpy(ops.multiply(ops.square(x), ops.sum(ops.ones(3)))).tolist() == 12

    model = cg.wrap(
        lambda params, x: ops.sum(ops.multiply(x, ops.softplus(params["w"]))),
        framework="mxnet",
        params={"w": np.zeros((), "f")},
    )
    Y, backprop = model.begin_update(np.ones(4, "f"))
    backprop(np.ones_like(Y))
    assert model.get_grads()["w"].tolist() == 2


def test_a_second_derivative_raises():
    with pytest.raises(cg.NotSupportedError, match="second derivative"):
        ops.grad(ops.grad(ops.exp))(2.0)


@pytest.mark.parametrize("case", [case for case in CASES if case.args], ids=lambda case: case.name)
def test_operands_from_convert_under_numpy_shapes(case):
    """`cg.wrap` runs a function like this when an input or a weight is 0-d."""
    operands = case.operands(False)
    arrays = cg.convert([x.astype("f") if x.dtype.kind == "f" else x for x in operands], "mxnet")
    with mx.np_shape(True):
        TestOps().check_results(ops, case.call(ops, *arrays), case.expected(operands, False))


def test_more_axes_than_mxnet_transposes():
    x, axes = np.arange(384.0).reshape(2, 3, 2, 2, 4, 2, 2), (6, 1, 0, 4, 2, 5, 3)
    assert (ops.to_numpy(ops.permute_dims(x, axes)) == x.transpose(axes)).all()


@pytest.mark.parametrize(("dtype", "exponent"), [("int32", 19), ("int64", 33)])
def test_integer_powers_are_exact(dtype, exponent):
    assert ops.to_numpy(ops.pow(ops.asarray([3, -3], dtype), exponent)).tolist() == [
        3**exponent,
        -(3**exponent),
    ]
