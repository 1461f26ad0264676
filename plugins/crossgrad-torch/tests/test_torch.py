"""What is special to torch. The conformance kit covers the rest."""

import copy

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import crossgrad as cg

X = np.random.default_rng(0).normal(size=(6, 4)).astype("f")


def step(model, optimizer, inputs=X):
    Y, backprop = model.begin_update(inputs)
    backprop(Y)
    model.finish_update(optimizer)


def native_step(module, optimizer, inputs=X):
    optimizer.zero_grad()
    (module(torch.tensor(inputs)) ** 2 / 2).sum().backward()
    optimizer.step()


def assert_same_weights(module, twin):
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "make",
    [torch.conj, lambda z: z.conj().imag, lambda z: z.real.requires_grad_() * 2],
    ids=["conj", "neg", "grad"],
)
def test_lazy_bits_and_graphs_convert_to_the_printed_values(make):
    tensor = make(torch.tensor([1 + 2j, 3 - 4j]))
    assert cg.convert(tensor, "numpy").tolist() == tensor.tolist()


def test_memory_is_shared_where_that_is_safe():
    tensor = torch.arange(6.0).reshape(2, 3).T
    assert (
        cg.convert(cg.convert(tensor, "numpy", copy=False), "torch", copy=False).data_ptr()
        == tensor.data_ptr()
    )
    with pytest.raises(cg.ConversionError, match="negative"):
        cg.convert(X[::-1], "torch", copy=False)
    with pytest.raises(cg.ConversionError, match="cannot be shared"):
        cg.convert(torch.tensor([1j]).conj(), "numpy", copy=False)


@pytest.mark.parametrize("tensor", [torch.eye(2).to_sparse(), torch.empty(2, device="meta")])
def test_tensors_without_dense_values_are_refused_by_position(tensor):
    with pytest.raises(cg.ConversionError, match=r"tree\[1\]"):
        cg.convert([X, tensor], "numpy")


def test_an_lstm_matches_native_with_its_state_fed_back():
    lstm, x = nn.LSTM(4, 3), torch.tensor(X[:, None], requires_grad=True)
    model = cg.wrap(lstm)
    (_, state), first = model.begin_update(X[:, None])
    (output, _), second = model.begin_update((X[:, None], state))
    late, d_state = second((np.ones_like(output), None))
    early = first((None, d_state))
    lstm(x, lstm(x)[1])[0].sum().backward()
    np.testing.assert_allclose(early + late, x.grad, atol=1e-6)
    for name, weight in lstm.named_parameters():
        np.testing.assert_allclose(model.get_grads()[name], weight.grad, atol=1e-5)


def test_a_child_in_eval_mode_stays_frozen_and_an_eval_root_trains_whole():
    module = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4))
    model = cg.wrap(module)
    step(model, cg.SGD(0.1))
    assert [int(norm.num_batches_tracked) for norm in module] == [0, 1]
    module.eval()
    step(model, cg.SGD(0.1))
    assert [int(norm.num_batches_tracked) for norm in module] == [1, 2]
    assert not any(each.training for each in module.modules())


def test_a_modules_own_train_method_is_honoured():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    module = FrozenNorm(nn.BatchNorm1d(4), nn.BatchNorm1d(4)).eval()
    step(cg.wrap(module), cg.SGD(0.1))
    assert [int(norm.num_batches_tracked) for norm in module] == [0, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_trains_and_predicts_in_the_right_modes():
    twin = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    module = torch.jit.script(copy.deepcopy(twin))
    model = cg.wrap(module)
    step(model, cg.SGD(0.1))
    native_step(twin, torch.optim.SGD(twin.parameters(), 0.1))
    np.testing.assert_allclose(model.predict(X), twin.eval()(torch.tensor(X)).detach(), atol=1e-5)
    assert module.training


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_layer(mode):
    module = nn.Linear(4, 3)
    twin, model, optimizer = copy.deepcopy(module), cg.wrap(module), cg.Adam(0.1)
    reference = torch.optim.Adam(twin.parameters(), 0.1)
    with mode():
        step(model, optimizer)
    step(model, optimizer)
    for _ in range(2):
        native_step(twin, reference)
    assert_same_weights(module, twin)


def test_changes_to_the_module_are_noticed():
    module = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    model, optimizer = cg.wrap(module), cg.Adam(0.1)
    for change in (
        lambda: module.append(nn.Linear(2, 2)),
        lambda: module.__delitem__(1),
        lambda: setattr(module[0], "bias", nn.Parameter(torch.ones(3))),
        lambda: module.__setitem__(2, nn.Linear(2, 5)),
        module.double,
    ):
        step(model, optimizer)
        change()
        before = copy.deepcopy(module.state_dict())
        step(model, optimizer)
        assert list(model.get_params()) == list(before)
        assert all((module.state_dict()[name] != value).any() for name, value in before.items())
    assert model.predict(X).dtype == np.float64


def test_a_weight_that_grows_in_place_keeps_its_momentum():
    table = nn.Embedding.from_pretrained(torch.ones(2, 3), freeze=False)
    model, optimizer = cg.wrap(table), cg.SGD(0.1, momentum=0.5)
    step(model, optimizer, np.array([0]))
    table.weight.data = torch.cat([table.weight.data, torch.ones(1, 3)])
    step(model, optimizer, np.array([2]))
    np.testing.assert_allclose(model.get_params()["weight"][:, 0], [0.85, 1, 0.9], rtol=1e-6)


def test_lazy_modules_are_built_by_initialize():
    model = cg.chain(cg.Linear(), nn.Linear(5, 2), nn.LazyLinear(3)).initialize(X)
    assert [value.shape for value in model.get_params().values()] == [
        (5, 4),
        (5,),
        (2, 5),
        (2,),
        (3, 2),
        (3,),
    ]


def test_a_weight_tied_across_layers_gets_one_update():
    encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 4)
    decoder.weight = encoder.weight
    twin = copy.deepcopy(nn.Sequential(encoder, decoder))
    model, optimizer = cg.chain(encoder, decoder), cg.Adam(0.1, weight_decay=0.1)
    reference = torch.optim.AdamW(twin.parameters(), 0.1, weight_decay=0.1)
    for _ in range(3):
        step(model, optimizer)
        native_step(twin, reference)
    assert_same_weights(nn.Sequential(encoder, decoder), twin)
    assert list(model.get_params()) == [name for name, _ in twin.named_parameters()]
    first, second = model.copy().layers
    assert first.native.weight is second.native.weight is not encoder.weight


def test_a_module_shared_by_two_models_has_one_optimizer_state():
    trunk, heads = nn.Linear(4, 3), [nn.Linear(3, 2), nn.Linear(3, 1)]
    everything = nn.ModuleList([trunk, *heads])
    twin = copy.deepcopy(everything)
    models, optimizer = [cg.chain(trunk, head) for head in heads], cg.Adam(0.1)
    reference = torch.optim.Adam(twin.parameters(), 0.1)
    for task in (0, 1, 1, 0, 1):
        step(models[task], optimizer)
        native_step(nn.Sequential(twin[0], twin[task + 1]), reference)
    assert_same_weights(everything, twin)


def test_complex_weights_follow_torchs_adam():
    module = nn.Linear(4, 2, dtype=torch.complex64)
    twin, model, optimizer, Z = copy.deepcopy(module), cg.wrap(module), cg.Adam(0.1), X + 1j * X[::-1]
    reference = torch.optim.Adam(twin.parameters(), 0.1)
    for _ in range(3):
        step(model, optimizer, Z)
        reference.zero_grad()
        (twin(torch.tensor(Z)).abs() ** 2 / 2).sum().backward()
        reference.step()
    assert_same_weights(module, twin)


def test_a_function_trains_parameters_in_place_and_copies_other_arrays():
    scale, shift = nn.Parameter(torch.ones(4)), np.zeros(4, "f")
    model = cg.wrap(lambda p, x: x * p["a"] + p["b"][0], framework="torch", params={"a": scale, "b": [shift]})
    step(model, cg.SGD(0.1))
    np.testing.assert_allclose(scale.detach(), 1 - 0.1 * (X * X).sum(0), rtol=1e-5)
    np.testing.assert_allclose(model.get_params()["b.0"], -0.1 * X.sum(0), rtol=1e-5)
    assert not shift.any()


def test_parameters_that_would_not_be_trained_get_a_warning():
    hidden = nn.Linear(4, 2)
    with pytest.warns(cg.CrossgradWarning, match="2 parameter"):
        cg.wrap(lambda x: hidden(x), framework="torch").begin_update(X)


def test_checkpointing_works_unless_reentrant():
    from torch.utils.checkpoint import checkpoint

    def wrapped(reentrant):
        return cg.wrap(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant), framework="torch")

    np.testing.assert_allclose(wrapped(False).begin_update(X)[1](X), X * np.cos(X), atol=1e-6)
    with pytest.raises(cg.NotSupportedError, match="use_reentrant=False"):
        wrapped(True).begin_update(X)


def test_the_scaler_follows_torchs_through_real_overflows():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    twin, scaler, optimizer = (
        copy.deepcopy(module),
        cg.GradScaler(2.0**18, growth_interval=3),
        cg.SGD(0.01, 0.9),
    )
    model = cg.wrap(module, mixed_precision="float16", grad_scaler=scaler)
    theirs = torch.amp.GradScaler("cpu", 2.0**18, growth_interval=3)
    reference = torch.optim.SGD(twin.parameters(), 0.01, 0.9)
    for _ in range(25):
        step(model, optimizer)
        reference.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = twin(torch.tensor(X, requires_grad=True))
        theirs.scale((output.float() ** 2 / 2).sum()).backward()
        theirs.step(reference)
        theirs.update()
        assert scaler.scale == theirs.get_scale()
    assert 3 < scaler.skipped < 20
    assert_same_weights(module, twin)


def test_true_means_bfloat16_without_a_scaler_on_the_cpu():
    seen, module = [], nn.Linear(4, 2)
    module.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    model = cg.wrap(module, mixed_precision=True)
    assert (model.predict(X).dtype, seen, model.grad_scaler) == (np.float32, [torch.bfloat16], None)


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_file_loads(tmp_path, prefix, zipped):
    saved, other = (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(2))
    saved(torch.tensor(X))
    torch.save(saved.state_dict(prefix=prefix), tmp_path / "file", _use_new_zipfile_serialization=zipped)
    cg.wrap(other).from_disk(tmp_path / "file")
    assert_same_weights(other, saved)


def test_a_pickled_module_is_refused(tmp_path):
    torch.save(nn.Linear(4, 3), tmp_path / "file")
    with pytest.raises(cg.CheckpointError, match="would run code"):
        cg.wrap(nn.Linear(4, 3)).from_disk(tmp_path / "file")


def test_the_native_file_opens_in_plain_torch(tmp_path):
    saved, other = nn.Linear(4, 3), nn.Linear(4, 3)
    cg.wrap(saved).to_disk(tmp_path / "file", format="native")
    other.load_state_dict(torch.load(tmp_path / "file", weights_only=True))
    assert_same_weights(other, saved)


def test_resizing_keeps_a_native_optimizers_state():
    module = nn.Linear(4, 2)
    twin = copy.deepcopy(module)
    model = cg.wrap(module, optimizer=lambda native: torch.optim.Adam(native.parameters(), 0.1))
    reference = torch.optim.Adam(twin.parameters(), 0.1)
    for width in (2, 3, 3):
        step(model.resize_output(width), None)
        native_step(twin, reference)
    torch.testing.assert_close(module.weight[:2], twin.weight)


def test_a_module_that_cannot_be_resized_says_why():
    with pytest.raises(cg.NotSupportedError, match="LayerNorm"):
        cg.wrap(nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))).resize_output(5)


class Noisy(nn.Module):
    """Shifts its input in training only, inside a block that runs again in the backward pass."""

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(
            lambda x: torch.sin(x + self.training), x, use_reentrant=False
        )


@pytest.mark.parametrize("train", [True, False])
def test_checkpointed_blocks_run_again_in_the_same_mode(train):
    module = Noisy().train(not train)
    dX = cg.wrap(module).begin_update(X, train=train)[1](np.ones_like(X))
    np.testing.assert_allclose(dX, np.cos(X + train), atol=1e-6)
    assert module.training != train


def test_a_tensor_hidden_in_an_object_is_refused():
    hide = cg.wrap(lambda x: (torch.distributions.Normal(x, 1.0),), framework="torch")
    with pytest.raises(cg.NotSupportedError, match=r"layer 1 .*inside some object"):
        cg.chain(hide, cg.wrap(lambda normal: normal.rsample(), framework="torch")).begin_update(X)


def test_a_waiting_gradient_is_never_applied_to_another_weight():
    module = nn.Sequential(nn.Linear(4, 2))
    model, optimizer = cg.wrap(module), cg.Adam(0.1)
    model.begin_update(X)[1](np.ones((6, 2)))
    module[0] = nn.Linear(4, 2)
    before = model.get_params()
    model.finish_update(optimizer)
    np.testing.assert_equal(model.get_params(), before)
    model.begin_update(X)[1](np.ones((6, 2)))
    module[0].weight.data = torch.ones(5000, 4)
    with pytest.raises(cg.StateError, match="clear_grads"):
        model.finish_update(optimizer)


def test_a_native_optimizer_whose_weight_was_replaced_is_refused():
    module = nn.Sequential(nn.Linear(4, 2))
    model = cg.wrap(module, optimizer=lambda native: torch.optim.SGD(native.parameters(), 0.1))
    step(model, None)
    module[0] = nn.Linear(4, 2)
    with pytest.raises(cg.StateError, match="has been replaced"):
        step(model, None)


def test_a_failing_native_optimizer_does_not_make_another_step_twice():
    first = cg.wrap(nn.Linear(4, 2), optimizer=lambda native: torch.optim.SGD(native.parameters(), 0.1))
    model = cg.chain(
        first, cg.wrap(nn.Linear(2, 2), optimizer=lambda native: torch.optim.LBFGS(native.parameters()))
    )
    model.begin_update(X)[1](np.ones((6, 2)))
    expected = first.get_params()["bias"] - 0.1 * first.get_grads()["bias"]
    for _ in range(2):
        with pytest.raises(cg.CrossgradError, match="closure"):
            model.finish_update()
    np.testing.assert_allclose(first.get_params()["bias"], expected, rtol=1e-5)


def test_a_functions_native_optimizer_is_built_from_its_params():
    model = cg.wrap(
        lambda params, ids: params["table"][ids],
        framework="torch",
        params={"table": np.ones((3, 2), "f")},
        optimizer=lambda params: torch.optim.SparseAdam(list(params.values()), 0.1),
    )
    step(model, None, np.array([1]))
    np.testing.assert_allclose(model.get_params()["table"][:, 0], [1, 0.9, 1], rtol=1e-5)


def test_a_gradient_without_memory_is_made_dense():
    model = cg.wrap(lambda params, x: x * params["w"].sgn(), framework="torch", params={"w": np.ones(4, "f")})
    step(model, cg.Adam(0.1, weight_decay=1.0))
    np.testing.assert_allclose(model.get_params()["w"], 0.9)


def test_state_that_a_checkpoint_would_miss_gets_a_warning():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return 3

    with pytest.warns(cg.CrossgradWarning, match="_extra_state"):
        cg.wrap(Counting(4, 2)).to_bytes()


def test_an_overflow_in_a_frozen_float16_layer_skips_the_step():
    backbone = nn.Sequential(nn.Embedding.from_pretrained(torch.full((2, 4), 1e5)), nn.Linear(4, 4))
    model = cg.chain(cg.wrap(backbone.requires_grad_(False), mixed_precision="float16"), nn.Linear(4, 2))
    before = model.get_params()
    step(model, cg.Adam(), np.array([0, 1]))
    np.testing.assert_equal(model.get_params(), before)
    assert model.grad_scaler.skipped == 1


def test_default_scalers_back_off_together():
    model = cg.chain(*[cg.wrap(nn.Linear(4, 4), mixed_precision="float16") for _ in range(3)])
    model.begin_update(X)[1](np.full_like(X, 100))
    model.finish_update(cg.Adam())
    assert [layer.grad_scaler.scale for layer in model.layers] == [32768] * 3


def test_a_head_registered_before_its_body_is_not_mistaken():
    module = nn.ModuleDict({"head": nn.Linear(8, 3), "body": nn.Linear(4, 8)})
    with pytest.raises(cg.NotSupportedError, match="order they run"):
        cg.wrap(module).resize_output(4)
    model = cg.chain(nn.Flatten(), nn.Linear(4, 2), cg.wrap(torch.tanh, framework="torch"))
    assert model.resize_input(3).resize_output(5).predict(X[:, :3]).shape == (6, 5)
