import numpy as np
import pytest
from thinc.api import Adam, Dropout, Linear, Model, Optimizer, chain, noop

from crossgrad.testing import Conformance


def tanh_forward(model, X, is_train):
    Y = model.ops.xp.tanh(X)
    return Y, lambda dY: dY * (1 - Y * Y)


def scale_forward(model, X, is_train):
    scale = model.get_param("scale")

    def backprop(dY):
        model.inc_grad("scale", (dY * X).reshape(-1, *scale.shape).sum(axis=0))
        return dY * scale

    return X * scale, backprop


def embedding_forward(model, inputs, is_train):
    ids, mask = inputs
    table = model.get_param("table")

    def backprop(dY):
        grad = model.ops.xp.zeros_like(table)
        model.ops.xp.add.at(grad, ids, dY * mask[..., None])
        model.inc_grad("table", grad)
        return []

    return table[ids] * mask[..., None], backprop


def recurrent_forward(model, inputs, is_train):
    x, (h, c) = inputs
    gate = model.get_param("gate")
    c2 = c * gate + x
    h2 = c2 * h

    def backprop(dY):
        d_out, (d_h2, d_c2) = dY
        d_h2 = d_h2 + d_out * gate
        d_c2 = d_c2 + d_h2 * h
        model.inc_grad("gate", d_out * h2 + d_c2 * c)
        return d_c2, (d_h2 * c2, d_c2 * gate)

    return (h2 * gate, (h2, c2)), backprop


def own_weight_forward(model, X, is_train):
    def backprop(dY):
        model.inc_grad("weight", dY)
        return None

    return model.get_param("weight"), backprop


def in_place_forward(model, X, is_train):
    X *= 2
    return X * X, lambda dY: dY * X * 4


class Momentum(Optimizer):
    """Thinc's own SGD has no momentum."""

    def __call__(self, key, weights, gradient):
        self.mom1[key] = 0.9 * self.mom1.get(key, 0) + gradient.ravel()
        return weights - self.learn_rate * self.mom1[key].reshape(weights.shape), gradient


class TestThinc(Conformance):
    framework = "thinc"
    lacks = (
        "functions",
        "batch_norm",
        "freezing",
        "mixed_precision",
        "submodule_modes",
        "own_losses",
        "constraints",
        "unconvertible_arrays",
    )
    skips = (
        "test_a_derivative_leaves_the_running_statistics_alone",
        "test_a_derivative_sees_the_mask_of_its_pass",
        "test_a_mapped_backward_pass_equals_a_loop",
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_a_mapped_pass_raises_if_its_examples_move_state_apart",
        "test_a_seed_decides_the_masks",
        "test_an_immutable_array_cannot_be_written_through_a_view",
        "test_fixed_arrays_keep_their_values",
        "test_fixed_draws_keep_everything_and_are_counted",
        "test_forward_derivatives_are_right",
        "test_full_precision_is_a_context_that_ends",
        "test_only_a_training_pass_keeps_a_functions_new_state",
        "test_reusable_residuals_serve_twice",
        "test_second_derivatives_are_right_in_both_modes",
        "test_third_derivatives_are_right",
        "test_traced_shapes_are_forwards_and_leave_no_trace",
    )

    def dense(self, weight, bias):
        linear = Linear(*weight.shape[::-1])
        linear.set_param("W", np.ascontiguousarray(weight.T))
        linear.set_param("b", bias)
        return chain(linear, Model("tanh", tanh_forward))

    def dropout(self):
        return Dropout(0.5)

    def embedding(self, table):
        return Model("embedding", embedding_forward, params={"table": table.copy()})

    def recurrent(self, gate):
        return Model("recurrent", recurrent_forward, params={"gate": gate.copy()})

    def partly_used(self, scale, unused):
        return Model("scale", scale_forward, params={"scale": np.array(scale), "unused": np.array(unused)})

    def tied(self, weight):
        shared = Model("scale", scale_forward, params={"scale": weight.copy()})
        return chain(shared, shared)

    def own_weight(self, weight):
        return Model("own_weight", own_weight_forward, params={"weight": weight.copy()})

    def identity(self):
        return noop()

    def in_place(self):
        return Model("in_place", in_place_forward)

    def native_optimizer(self, native):
        return Momentum(0.1, beta1=0.0, beta2=0.0)

    def native_adam(self, native):
        return Adam(0.1)

    def lazy_dense(self, n_out):
        return Linear(n_out)

    def modes(self, model):
        return [(node.grad_names, dict(node.attrs)) for node in model.native.walk()]


@pytest.mark.gpu
class TestThincOnGpu(TestThinc):
    device = "gpu"
    lacks = (*TestThinc.lacks, "random_state")  # CuPy hides its generator's
