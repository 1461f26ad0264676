"""The toy framework's arrays. Their pullbacks are made of the same operations, so they nest."""

import numpy as np


class Tensor:
    """An array, with the tensors that it was computed from and the pullback to each."""

    __array_ufunc__ = None

    def __init__(self, data, parents=()):
        self.data, self.parents = np.asarray(data), parents

    @property
    def shape(self):
        return self.data.shape

    @property
    def dtype(self):
        return self.data.dtype

    @property
    def T(self):
        return Tensor(self.data.T, [(self, lambda grad: grad.T)])

    def _operand(self, other):
        return other if isinstance(other, Tensor) else Tensor(np.asarray(other, self.dtype))

    def __add__(self, other):
        other = self._operand(other)
        parents = [(each, lambda grad, each=each: grad.sum_to(each.shape)) for each in (self, other)]
        return Tensor(self.data + other.data, parents)

    def __mul__(self, other):
        other = self._operand(other)
        pairs = ((self, other), (other, self))
        parents = [(a, lambda grad, a=a, b=b: (grad * b).sum_to(a.shape)) for a, b in pairs]
        return Tensor(self.data * other.data, parents)

    def __imul__(self, number):
        self.data *= number
        return Tensor(self.data, [(self, lambda grad: grad * number)])

    def __getitem__(self, index):
        """Not differentiated."""
        return Tensor(self.data[index])

    def __sub__(self, other):
        return self + other * -1

    def __matmul__(self, other):
        parents = [(self, lambda grad: grad @ other.T), (other, lambda grad: self.T @ grad)]
        return Tensor(self.data @ other.data, parents)

    def __pow__(self, power):
        return Tensor(self.data**power, [(self, lambda grad: grad * self ** (power - 1) * power)])

    def tanh(self):
        return Tensor(np.tanh(self.data), [(self, lambda grad: grad - grad * self.tanh() ** 2)])

    def conj(self):
        return Tensor(self.data.conj(), [(self, Tensor.conj)])

    def astype(self, dtype):
        with np.errstate(over="ignore"):
            return Tensor(self.data.astype(dtype), [(self, lambda grad: grad.astype(self.dtype))])

    def sum_to(self, shape):
        """Undo a broadcast from that shape."""
        data = self.data.sum(tuple(range(self.data.ndim - len(shape))))
        data = data.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)
        return Tensor(data, [(self, lambda grad: grad * np.ones(self.shape))])

    def mean_of_rows(self):
        return self.sum_to(self.shape[1:]) * (1 / self.shape[0])

    def alias(self):
        """Return a node of its own with the same values, to differentiate by."""
        return Tensor(self.data, [(self, lambda grad: grad)])


def gradients(seeded, sources):
    """Pull back from (output, gradient) pairs. A source that none of them reaches gets None.

    As in JAX, the gradient of x in x * w is dy * w, also for complex numbers.
    """
    order, seen, found = [], set(), {}

    def visit(tensor):
        if tensor not in seen:
            seen.add(tensor)
            for parent, _ in tensor.parents:
                visit(parent)
            order.append(tensor)

    def add(tensor, grad):
        found[tensor] = found[tensor] + grad if tensor in found else grad

    for output, grad in seeded:
        visit(output)
        add(output, grad)
    with np.errstate(over="ignore", invalid="ignore"):
        for tensor in reversed(order):
            for parent, pull_back in tensor.parents:
                add(parent, pull_back(found[tensor]))
    return [found.get(source) for source in sources]


class SparseTensor(Tensor):
    """Stands for an array that has no dense buffer."""
