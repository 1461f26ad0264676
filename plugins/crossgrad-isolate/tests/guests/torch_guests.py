"""Factories of torch models."""

import torch
from torch import nn

import crossgrad as cg

_last_dense = []


def _sgd(native):
    return torch.optim.SGD(native.parameters(), lr=0.1, momentum=0.9)


def _adamw(native):
    return torch.optim.AdamW(native.parameters(), lr=0.01)


def dense(weight, bias, native_optimizer=None, mixed_precision=False, scale=None):
    linear = nn.Linear(*weight.shape)
    linear.weight, linear.bias = nn.Parameter(torch.tensor(weight).T), nn.Parameter(torch.tensor(bias))
    _last_dense[:] = [linear]
    return cg.wrap(
        nn.Sequential(linear, nn.Tanh()),
        optimizer={"sgd": _sgd, "adamw": _adamw}.get(native_optimizer),
        mixed_precision=mixed_precision,
        grad_scaler=scale and cg.GradScaler(scale),
    )


def freeze_last_dense():
    return _last_dense[0].requires_grad_(False)


def freeze_last_bias():
    _last_dense[0].bias.requires_grad_(False)
    return _last_dense[0]


def lazy_dense(n_out):
    return nn.LazyLinear(n_out)


def dropout():
    return nn.Dropout(0.5)


def batch_norm(width):
    return nn.BatchNorm1d(width)


def embedding(table):
    def look_up(params, ids, mask):
        return params["table"][ids] * mask[..., None]

    return cg.wrap(look_up, framework="torch", params={"table": table})


def kit_function(function, params):
    from crossgrad.testing import _base

    return cg.wrap(getattr(_base, function), framework="torch", params=params)


def network(native_optimizer=False):
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Tanh(), nn.Linear(6, 3))
    return cg.wrap(module, optimizer=_adamw if native_optimizer else None)


def chained(native_optimizer=False):
    return cg.chain(network(native_optimizer), cg.Dropout(0.2), cg.wrap(nn.Dropout(0.2)))


def half_native():
    return cg.chain(network(True), cg.Linear(2, n_in=3))


def tied_chain():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return cg.chain(first, nn.Tanh(), second, first)


def renormalizing():
    """Its forward pass changes its weight."""
    return nn.Embedding(5, 3, max_norm=0.5)


def reports_wanted():
    return cg.wrap(lambda x: (x * 2, x.requires_grad), framework="torch")


def normalized():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6))


def mixture_of_experts():
    from transformers import MixtralConfig, MixtralModel

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}
    return MixtralModel(MixtralConfig(**heads, **sizes))
