import pytest

from crossgrad.testing import Conformance
from crossgrad_mxnet import import_mxnet

mx = import_mxnet()
nn = mx.gluon.nn


class MaskedEmbedding(nn.HybridBlock):
    def __init__(self, table):
        super().__init__()
        self.table = nn.Embedding(*table.shape, sparse_grad=True)
        self.table.initialize()
        self.table.weight.set_data(table)

    def hybrid_forward(self, F, ids, mask):
        return F.broadcast_mul(self.table(ids), mask.astype("float32").expand_dims(-1))


class Scale(nn.HybridBlock):
    def __init__(self, shape, params=None):
        super().__init__(params=params)
        self.weight = self.params.get("weight", shape=shape)

    def hybrid_forward(self, F, x, weight):
        return F.broadcast_mul(x, weight)


class DoubleThenSquare(mx.autograd.Function):
    """MXNet allows an in-place operator on the tape only inside a custom function."""

    def forward(self, x):
        x *= 2
        self.save_for_backward(x.detach())
        return x * x

    def backward(self, dy):
        return 4 * self.saved_tensors[0] * dy


class TestMXNet(Conformance):
    framework = "mxnet"
    lacks = ("mixed_precision", "submodule_modes", "own_losses", "constraints")
    lacks_dtypes = ("bfloat16", "complex64")
    hybridized = False
    skips = (
        "test_a_derivative_leaves_the_running_statistics_alone",
        "test_a_derivative_sees_the_mask_of_its_pass",
        "test_a_dropped_pass_is_freed",
        "test_a_mapped_backward_pass_equals_a_loop",
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_a_mapped_pass_raises_if_its_examples_move_state_apart",
        "test_an_immutable_array_cannot_be_written_through_a_view",
        "test_fixed_arrays_keep_their_values",
        "test_forward_derivatives_are_right",
        "test_full_precision_is_a_context_that_ends",
        "test_only_a_training_pass_keeps_a_functions_new_state",
        "test_reusable_residuals_serve_twice",
        "test_second_derivatives_are_right_in_both_modes",
        "test_state_is_swapped_too",
        "test_swapped_variables_are_used_and_given_back",
        "test_third_derivatives_are_right",
        "test_traced_shapes_are_forwards_and_leave_no_trace",
    )

    def finished(self, block):
        block.hybridize(self.hybridized)
        return block

    def dense(self, weight, bias):
        block = nn.Dense(len(bias), "tanh", in_units=len(weight))
        block.initialize()
        block.weight.set_data(weight.T)
        block.bias.set_data(bias)
        return self.finished(block)

    def dropout(self):
        return self.finished(nn.Dropout(0.5))

    def batch_norm(self, width):
        return self.finished(nn.BatchNorm())

    def embedding(self, table):
        return self.finished(MaskedEmbedding(table))

    def tied(self, weight):
        block, first = nn.HybridSequential(), Scale(weight.shape)
        block.add(first, Scale(weight.shape, first.params))
        block.initialize()
        first.weight.set_data(weight)
        return self.finished(block)

    def in_place(self):
        return lambda x: DoubleThenSquare()(x)

    def freeze(self, model):
        model.native.collect_params().setattr("grad_req", "null")

    def native_optimizer(self, native):
        return mx.gluon.Trainer(native.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9})

    def freeze_bias(self, model):
        model.native.bias.grad_req = "null"

    def native_adam(self, native):
        return mx.gluon.Trainer(native.collect_params(), "adam", {"learning_rate": 0.1})

    def lazy_dense(self, n_out):
        return self.finished(nn.Dense(n_out))

    def unconvertible_arrays(self):
        return [mx.nd.ones((2, 2)).tostype(kind) for kind in ("csr", "row_sparse")]

    def modes(self, model):
        return (
            mx.autograd.is_recording(),
            mx.autograd.is_training(),
            mx.is_np_shape(),
            mx.current_context(),
            [(p.grad_req, p.grad().asnumpy().tolist()) for p in model.native.collect_params().values()],
        )


class TestHybridized(TestMXNet):
    lacks = (*TestMXNet.lacks, "pickle")  # Gluon's compiled graphs do not pickle
    hybridized = True


@pytest.mark.gpu
class TestMXNetOnGpu(TestMXNet):
    device = "gpu"
