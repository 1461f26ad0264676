import torch

import crossgrad as cg
from crossgrad.testing.ops import OpsConformance


class TestOps(OpsConformance):
    framework = "torch"


ops = cg.get_ops("torch")


def test_backward_reaches_a_variable():
    w = ops.variable([1.0, 2.0])
    ops.sum(ops.square(ops.value(w))).backward()
    assert isinstance(w, torch.nn.Parameter)
    assert w.grad.tolist() == [2, 4]


def test_gradients_nest_and_keep_no_graph_otherwise():
    x = ops.asarray(2.0)
    assert ops.grad(ops.grad(lambda x: x**3))(x) == 12
    assert ops.grad(lambda x: ops.grad(lambda y: x * x * y)(1.0))(x) == 4
    assert not ops.grad(lambda x: x**3)(x).requires_grad
    with torch.no_grad():
        assert ops.grad(lambda x: x**3)(x) == 12


def test_its_own_dtypes_and_complex_numbers():
    a, b = torch.tensor([[2, 1j], [3, 4 - 1j]]), torch.tensor([1, 2j])
    torch.testing.assert_close(a.mH @ ops.solve(a, b, adjoint=True), b)
    assert ops.softplus(ops.zeros(2, torch.bfloat16)).dtype == torch.bfloat16
