import pytest
import torch
from torch import nn

from crossgrad.testing import ArrayConformance, Conformance


class MaskedEmbedding(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)

    def forward(self, ids, mask):
        return self.table(ids) * mask[..., None]


class Scale(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return x * self.weight


class TestTorch(Conformance):
    framework = "torch"
    lacks = ("own_losses", "constraints")
    skips = (
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_an_immutable_array_cannot_be_written_through_a_view",
        "test_fixed_arrays_keep_their_values",
        "test_reusable_residuals_serve_twice",
    )

    def dense(self, weight, bias):
        linear = nn.Linear(*weight.shape)
        # Not contiguous, which the fused kernels and the checkpoint writer must cope with.
        linear.weight = nn.Parameter(torch.tensor(weight).T)
        linear.bias = nn.Parameter(torch.tensor(bias))
        return nn.Sequential(linear, nn.Tanh().eval())

    def dropout(self):
        return nn.Dropout(0.5)

    def batch_norm(self, width):
        return nn.BatchNorm1d(width)

    def embedding(self, table):
        return MaskedEmbedding(table)

    def tied(self, weight):
        shared = nn.Parameter(torch.tensor(weight))
        return nn.Sequential(Scale(shared), Scale(shared))

    def freeze(self, model):
        model.native.requires_grad_(False)

    def freeze_bias(self, model):
        model.native[0].bias.requires_grad_(False)

    def native_optimizer(self, native):
        return torch.optim.SGD(native.parameters(), lr=0.1, momentum=0.9)

    def native_adam(self, native):
        return torch.optim.Adam(native.parameters(), lr=0.1)

    def mixed_modes(self):
        return nn.Sequential(nn.Dropout().eval(), nn.Dropout())

    def lazy_dense(self, n_out):
        return nn.LazyLinear(n_out)

    def unconvertible_arrays(self):
        ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
        return [torch.eye(2).to_sparse(), ragged]

    def modes(self, model):
        return (
            [module.training for module in model.native.modules()],
            [weight.grad for weight in model.native.parameters()],
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
            torch.get_num_threads(),
        )


def dense(params, state, x):
    return torch.tanh(x @ params["weight"] + params["bias"]), state


def dropout(params, state, x, training):
    return nn.functional.dropout(x, 0.5, training), state


def batch_norm(params, state, x, training):
    return nn.functional.batch_norm(x, state["mean"], state["var"], params["scale"], training=training), state


class TestFunctionsWithState(Conformance):
    framework = "torch"
    lacks = (
        "embedding",
        "freezing",
        "shared_natives",
        "resize",
        "submodule_modes",
        "lazy_layers",
        *TestTorch.lacks,
    )
    skips = (
        "test_a_mapped_backward_pass_equals_a_loop",  # it writes its state, so the core loops
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_a_model_is_found_by_its_type",
        "test_fixed_arrays_keep_their_values",
        "test_reusable_residuals_serve_twice",
    )

    def dense(self, weight, bias):
        return dense, {"weight": weight, "bias": bias}, {"unchanged": torch.ones(7)}

    def dropout(self):
        return dropout, None, {}

    def batch_norm(self, width):
        return (
            batch_norm,
            {"scale": torch.ones(width)},
            {"mean": torch.zeros(width), "var": torch.ones(width)},
        )

    def native_optimizer(self, native):
        return torch.optim.SGD(native.values(), lr=0.1, momentum=0.9)

    def native_adam(self, native):
        return torch.optim.Adam(native.values(), lr=0.1)

    def modes(self, model):
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_num_threads()


for name in dir(ArrayConformance):  # Arrays convert alike for every kind of model.
    if name.startswith("test_"):
        setattr(TestFunctionsWithState, name, None)


@pytest.mark.gpu
class TestTorchOnGpu(TestTorch):
    device = "gpu"
