"""torch as a host, with torch and built-in guests."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import crossgrad as cg

X = torch.linspace(-1, 2, 24).reshape(6, 4).sin()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh(), nn.Linear(5, 4))


def grads(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


def test_accumulation_clipping_and_adam_equal_native():
    native, twin = network(), network()
    layer = cg.embed(native, "torch")
    for module in (layer, twin):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(module.parameters(), 0.05, eps=1e-3, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            first, second = module(X).square().sum(), module(module(X * 2)).sum()
            first.backward()
            second.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
    assert_close(native.state_dict(), twin.state_dict())
    assert_close(layer.state_dict(), twin.state_dict())
    assert_close(layer.eval()(X), twin.eval()(X))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_carries_weights_and_state(assign):
    trained, native = cg.embed(network(), "torch"), network(1)
    trained(X)
    layer = cg.embed(native, "torch")
    layer.load_state_dict(trained.state_dict(), assign=assign)
    assert_close(native.state_dict(), trained.state_dict())
    assert_close(layer.eval()(X), trained.eval()(X))


def test_a_saved_host_is_whole():
    layer = cg.embed(network(), "torch")
    layer(X)
    layer.get_parameter("0.bias").data += 1
    file = io.BytesIO()
    torch.save(nn.Sequential(layer), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_close(loaded.eval()(X), layer.eval()(X))
    loaded(X).sum().backward()
    torch.optim.SGD(loaded.parameters(), 1.0).step()
    assert_close(loaded[0].model.native[4].bias, layer.model.native[4].bias - len(X))


@pytest.mark.parametrize("size", [3, 100])
def test_either_side_may_change_a_weight_in_any_way(size):
    native = nn.Linear(size, size)
    for weight in native.parameters():  # Sums of whole numbers are exact in any order, on any processor.
        weight.data = torch.randint_like(weight, -100, 100)
    layer, x = cg.embed(native, "torch"), torch.arange(float(size))
    for changed in (layer, native, layer):
        for change in (lambda w: w[1, 2].add_(1), lambda w: w.copy_(w.flip(0))):
            change(changed.weight.data)  # which no version counter sees
            expected = changed.weight.detach().clone()
            assert_close(layer(x), expected @ x + layer.bias)
            assert_close((layer.weight, native.weight), (expected, expected))


def test_freezing_saves_the_work():
    native = nn.Linear(4, 4)
    computed, recorded = [], []
    native.weight.register_hook(computed.append)
    native.register_forward_hook(lambda *_: recorded.append(torch.is_grad_enabled()))
    layer = cg.embed(native, "torch")
    with torch.no_grad():
        assert not layer(X).requires_grad
    with torch.inference_mode():
        layer(X)
    assert not layer.requires_grad_(False)(X).requires_grad
    x = X.clone().requires_grad_()
    layer(x).sum().backward()
    assert_close(x.grad, native.weight.sum(0).expand(6, 4))
    assert (recorded, computed, layer.weight.grad) == ([False, False, False, True], [], None)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Embedding(7, 4)
        self.out, self.aside = nn.Linear(4, 7, bias=False), nn.Linear(4, 1)
        self.out.weight = self.model.weight

    def forward(self, ids, extra, *, gain=1.0):
        hidden = (self.model(ids) + extra) * gain
        return {"logits": self.out(hidden), "best": hidden.argmax(-1), "aside": self.aside(hidden)}


def test_structures_integers_ties_and_unused_weights():
    layer, twin = cg.embed(Tagger(), "torch"), Tagger()
    results = []
    for module in (layer, twin):
        extra = X.double().requires_grad_()
        output = module(torch.arange(6), extra if module is layer else extra.float(), gain=2.0)
        output["logits"].mul_(3).square().sum().backward()
        results.append((output, extra.grad, grads(module), module.state_dict()))
    assert_close(*results)
    assert layer.aside.weight.grad is None
    assert layer.out.weight is layer.state_dict(keep_vars=True)["model.weight"]


def test_a_model_embedded_twice_has_one_set_of_parameters():
    native = nn.Linear(4, 4)
    twin = copy.deepcopy(native)
    net = nn.Sequential(cg.embed(native, "torch"), cg.embed(native, "torch"))
    for module in (net, nn.Sequential(twin, twin)):
        for _ in range(2):
            module(X).sum().backward()
            for weight in module.parameters():
                weight.data -= 0.01 * weight.grad
    assert_close(net[1].model.native.state_dict(), twin.state_dict())


def test_a_retained_graph_replays_the_masks_and_moves_nothing():
    layer, twin = cg.embed(network(), "torch"), network()
    results = []
    for module in (layer, twin):
        torch.manual_seed(1)
        output = module(X)
        module(X + 1)
        output.square().sum().backward(retain_graph=True)
        output.sin().sum().backward()
        results.append((grads(module), module.state_dict(), torch.rand(3)))
    assert_close(*results)


def test_a_huge_masked_value_does_not_hide_that_a_replay_differs():
    rng, mask = np.random.default_rng(0), torch.full((8, 8), -1e9).triu(1)
    layer = cg.embed(cg.wrap(lambda x: x * x * rng.random() + mask, framework="torch"), "torch")
    x = torch.ones(8, 8, requires_grad=True)
    output = layer(x).sum()
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    for again in (output, slope.sum()):
        with pytest.raises(cg.StateError, match="gave another output"):
            again.backward(retain_graph=True)


def test_a_replay_that_differs_is_refused():
    rng = np.random.default_rng(0)
    noisy = cg.wrap(lambda x: x * rng.random(), framework="torch")
    output = cg.embed(noisy, "torch")(X.clone().requires_grad_()).sum()
    output.backward(retain_graph=True)
    with pytest.raises(cg.StateError, match="gave another output"):
        output.backward()


def test_a_backward_pass_after_the_step_is_refused():
    layer = cg.embed(nn.Linear(4, 4), "torch")
    first, second = layer(X).sum(), layer(X).sum()
    first.backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    with pytest.raises(cg.StateError, match="changed between its forward and backward"):
        second.backward()


def test_residuals_go_with_the_graph_or_the_backward_pass():
    kept = []

    def remember(x):
        hidden = x.exp()
        kept.append(weakref.ref(hidden))
        return hidden

    layer = cg.embed(cg.wrap(remember, framework="torch"), "torch")
    gc.disable()
    try:
        dropped, used = (layer(X.clone().requires_grad_()) for _ in range(2))
        assert all(ref() is not None for ref in kept)
        used.sum().backward()
        del dropped
        assert all(ref() is None for ref in kept)
    finally:
        gc.enable()


def test_functional_call_and_autocast():
    layer, twin = cg.embed(network(), "torch").eval(), network().eval()
    other = network(1).eval()
    assert_close(torch.func.functional_call(layer, dict(other.named_parameters()), X), other(X))
    with torch.autocast("cpu"):
        output = layer(X)
    assert_close(output, twin(X))


def test_resizing_waits_for_the_host_to_go():
    model = cg.Linear(3, n_in=4)
    layer = cg.embed(model, "torch")
    with pytest.raises(cg.StateError, match="a host holds its weights"):
        model.resize_output(4)
    layer.bias.data += 2
    del layer
    assert model.resize_output(4).get_params()["bias"].tolist() == [2, 2, 2, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compile_runs_it_and_export_says_why_not():
    net = nn.Sequential(cg.embed(network(), "torch"), nn.Tanh()).eval()
    assert_close(torch.compile(net, backend="eager")(X), network().eval()(X).tanh())
    for export in (torch.export.export, torch.jit.trace):
        with pytest.raises(cg.NotSupportedError, match=r"cannot export or trace.*cg\.translate"):
            export(net, (X,))


def test_saving_and_loading_notice_a_write_to_the_native_module():
    native = network(0)
    host = nn.Sequential(cg.embed(native, "torch"))
    native.load_state_dict(network(1).state_dict())
    saved = copy.deepcopy(host.state_dict())
    assert_close(saved["0.0.weight"], network(1)[0].weight)

    native.load_state_dict(network(2).state_dict())
    host.load_state_dict(saved)
    assert_close(native.state_dict(), network(1).state_dict())
