"""`cg.port`: its folder, its check, its report, and the model that `load()` returns."""

import collections
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.porting import assert_clean
from support.translation import assert_same, hosts_but, run_in_host

import crossgrad as cg
from crossgrad._port import folder as folder_module

needs_torch = pytest.mark.needs("torch", "crossgrad_torch")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def load(folder):
    return runpy.run_path(str(folder / "model.py"))["load"]()


def small():
    return cg.chain(cg.Linear(3, n_in=4), cg.Relu(), cg.Dropout(0.25))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "ported"


@pytest.mark.parametrize("host", hosts_but())
def test_it_predicts_draws_and_says_what_it_checked(host, folder):
    model = small()
    model.set_params({"0.bias": np.full(3, 50.0)})
    report = cg.port(model, host, folder, normal(2, 4))
    assert sorted(path.name for path in folder.parent.rglob("*")) == [
        "model.py",
        "ported",
        "weights.safetensors",
    ]
    assert "in training mode, on float32[1, 4]" in report.checked
    assert max(report.output_error, report.gradient_error, report.code_error) < 1e-5
    assert f"{report.output_error:.1e} in outputs" in str(report)

    ported, X = load(folder), normal(4000, 4)
    assert_same(ported, host, model, X)
    first, second = (run_in_host(ported, host, X, train=True, seed=seed)[0][0] for seed in range(2))
    assert_allclose(first[first > 0], model.predict(X)[first > 0] / 0.75, 1e-5)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.02)  # nine deviations
    for wrong in (normal(2, 5), normal(0, 4), np.ones((2, 4), "int32")):
        with pytest.raises(ValueError, match=r"takes Input\(dtype='float32', shape=\('n', 4\)\)"):
            run_in_host(ported, host, wrong)


@needs_torch
@pytest.mark.parametrize("host", hosts_but())
def test_ties_frozen_weights_state_branches_and_nesting(host, folder):
    import torch
    from torch import nn

    Pair = collections.namedtuple("Pair", "total doubled")

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
            self.second.weight = self.first.weight
            self.first.bias.requires_grad_(False)

        def forward(self, x, scale):
            y = self.norm(self.second(self.first(x).tanh())) * scale * torch.tensor([1.0, 2, 3, 4])
            y = -y if x.shape[0] > 4 else y
            return {"pair": Pair(y.sum(), y * 2), "note": None}

    def X(batch):
        return {"x": normal(batch, 4), "scale": normal(batch, 1)}

    torch.manual_seed(0)
    model = cg.wrap(Odd())
    cg.port(model, host, folder, X(3), X(6))
    ported = load(folder)
    for batch, train in [(2, False), (4, True), (5, True), (9, False)]:
        assert_same(ported, host, model, X(batch), train=train)
    frozen_grad = run_in_host(ported, host, X(3))[2].get("first.bias")
    assert frozen_grad is None or not frozen_grad.any()


@needs_torch
@pytest.mark.parametrize("host", hosts_but("jax"))
@pytest.mark.slow
def test_an_argument_that_is_no_array_picks_a_graph(host, folder):
    model = cg.wrap(lambda x, power: x**power, framework="torch")
    samples = (cg.ArgsKwargs((normal(2, 4),), {"power": power}) for power in (2, 3))
    cg.port(model, host, folder, *samples, train=False)
    ported, X = load(folder), normal(5, 4)
    for power in (2, 3):
        assert_allclose(ported(X, power=power), X**power, 1e-5)
    with pytest.raises(ValueError, match="'power': 3"):
        ported(X, power=4)


@needs_torch
@pytest.mark.needs("ruff")
@pytest.mark.slow
def test_names_from_the_model_stay_text(folder):
    import torch
    from torch import nn

    attack = "\"'''\"\"\"]); open('broken_into', 'w') #\n\\"

    def forward(self, **inputs):
        return {attack: self.get_submodule(attack)(inputs[attack]) * inputs["class"] + inputs["scope"]}

    kinds = [type(name, (nn.Linear,), {}) for name in (attack, "import", "Run", "X", "9")]
    native = type(attack, (nn.Module,), {"forward": forward})()
    native.add_module(attack, nn.Sequential(*(kind(4, 4) for kind in kinds)))
    X = {attack: normal(3, 4), "class": normal(3, 1), "scope": normal(3, 4)}
    cg.port(native, "torch", folder, X)
    assert_clean(folder)
    tensors = {key: torch.tensor(x) for key, x in X.items()}
    torch.testing.assert_close(load(folder)(**tensors), native(**tensors))


@needs_torch
def test_the_torch_model_follows_casts_and_loads_other_weights(folder):
    import torch

    model = small()
    cg.port(model, "torch", folder, normal(2, 4), train=False)
    other = small()
    ported = load(folder).double()
    ported.load_state_dict({name: torch.tensor(value) for name, value in other.get_params().items()})
    Y = ported.train()(torch.tensor(normal(5, 4)))
    assert Y.dtype == torch.float64
    assert_allclose(Y.detach(), other.predict(normal(5, 4)), atol=1e-5)


@needs_torch
@pytest.mark.parametrize("host", hosts_but())
@pytest.mark.slow
def test_a_named_tuple_must_have_the_samples_fields(host, folder):
    Pair, Swapped = collections.namedtuple("Pair", "a b"), collections.namedtuple("Pair", "b a")
    a, b = normal(2, 5, 3)
    source = cg.wrap(lambda pair: pair.a - 2 * pair.b, framework="torch")
    sample = cg.ArgsKwargs((Pair(a[:2], b[:2]),), {})
    cg.port(source, host, folder, sample)
    for model in (load(folder), cg.translate(source, host, sample)):
        assert_allclose(run_in_host(model, host, Pair(a, b))[0][0], a - 2 * b, atol=1e-6)
        with pytest.raises(ValueError, match=r"takes Pair\(a=|named tuple \(b, a\)"):
            run_in_host(model, host, Swapped(a=a, b=b))


@needs_torch
def test_ties_outlast_a_cast_and_assigned_weights(folder):
    import torch

    norm = torch.nn.BatchNorm1d(3)
    source = torch.nn.Sequential(norm, torch.nn.Linear(3, 3), norm)
    cg.port(source, "torch", folder, normal(4, 3))
    cast, assigned = load(folder).double(), load(folder)
    source.double()
    assigned.load_state_dict({name: x.clone() for name, x in source.state_dict().items()}, assign=True)
    for model in (source, cast, assigned):
        model(torch.tensor(normal(6, 3)).double() + 3)[0].sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    for model in (cast, assigned):
        torch.testing.assert_close(dict(model.state_dict()), dict(source.state_dict()))

    X = torch.tensor(normal(5, 3)).double()
    torch.testing.assert_close(torch.export.export(cast.eval(), (X,)).module()(X), source.eval()(X))
    cast.get_submodule("2").weight = torch.nn.Parameter(torch.zeros(3).double())
    for use in (lambda: cast(X), cast.float):
        with pytest.raises(ValueError, match=r"'2\.weight' is tied to '0\.weight'"):
            use()
    assigned.load_state_dict({"2.running_mean": torch.ones(3).double()}, strict=False, assign=True)
    with pytest.raises(ValueError, match=r"'2\.running_mean' is tied"):
        assigned(X)


@needs_torch
def test_the_torch_model_takes_its_dtype_from_its_weights(folder):
    import torch

    model, X = small(), normal(5, 4)
    cg.port(model, "torch", folder, X, train=False)
    ported = load(folder)
    ported.load_state_dict({name: x.double() for name, x in ported.state_dict().items()}, assign=True)
    assert_allclose(ported(X).detach(), model.predict(X), atol=1e-5)
    assert ported(X).dtype == torch.float64


@needs_torch
def test_a_cast_to_its_own_dtype_keeps_what_a_half_model_computes_in_float32(folder):
    import torch

    class Norm(torch.nn.Linear):
        def forward(self, x):
            wide = super().forward(x).float() * torch.tensor([1e3, 1e5, 1e3])
            return (wide.square().mean(-1).sqrt() / 1e5).half()

    native, X = Norm(4, 3).half(), torch.tensor(normal(5, 4)).half()
    cg.port(native, "torch", folder, X, train=False)
    torch.testing.assert_close(load(folder).to("cpu", torch.half)(X), native(X), rtol=1e-2, atol=1e-3)


@needs_torch
def test_a_masked_row_stays_finite_in_half_precision(folder):
    import torch

    def masked(x):
        lowest = torch.finfo(x.dtype).min
        masks = (x < 50).to(x.dtype) * lowest, x.new_tensor([lowest, lowest / 2, lowest, lowest])
        return [(x + mask).softmax(-1).sum(-1) for mask in masks]

    cg.port(cg.wrap(masked, framework="torch"), "torch", folder, normal(2, 4), train=False)
    for dtype in (torch.float16, torch.bfloat16):
        X = torch.tensor(normal(5, 4), dtype=dtype)
        torch.testing.assert_close(load(folder).to(dtype)(X), masked(X), rtol=0, atol=0.02)


@needs_torch
def test_a_change_to_a_part_that_only_holds_weights_is_refused(folder):
    import torch
    from torch import nn

    native, X = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.tensor(normal(5, 4))
    cg.port(native, "torch", folder, X)
    frozen, replaced, translated = load(folder), load(folder), cg.translate(native, "torch", X)
    replaced.add_module("0", nn.Linear(4, 4))
    for model in (frozen, translated):
        model.get_submodule("1").eval()
    for model in (frozen, replaced, translated):
        with pytest.raises((ValueError, cg.NotSupportedError), match="only holds weights"):
            model(X)
    torch.testing.assert_close(frozen.eval()(X), native.eval()(X))


@needs_torch
@pytest.mark.needs("jax", "crossgrad_jax")
def test_jax_refuses_integers_that_it_would_wrap(folder):
    import torch

    class Hashed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("salt", torch.tensor([1, 2]))

        def forward(self, x):
            return (x + self.salt) % 7

    X = np.arange(6).reshape(3, 2)
    cg.port(Hashed(), "jax", folder, X, train=False)
    ported = load(folder)
    assert_allclose(ported({}, X), (X + np.array([1, 2])) % 7)
    for params, x in [({}, X + 2**33), ({"salt": np.array([2**33, 0])}, X)]:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            ported(params, x)


@pytest.mark.needs("tensorflow", "crossgrad_tensorflow")
def test_a_tensorflow_checkpoint_holds_the_keras_layers_weights(folder, tmp_path):
    import tensorflow as tf

    cg.port(small(), "tensorflow", folder, normal(2, 4))
    trained, restored = load(folder), load(folder)
    for variable in trained.named_variables.values():
        variable.assign(variable + 1)
    path = tf.train.Checkpoint(model=trained).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(model=restored).read(path).assert_consumed()
    assert_allclose(restored(normal(5, 4)), trained(normal(5, 4)))


@pytest.mark.needs("tensorflow", "crossgrad_tensorflow")
def test_the_keras_layer_is_saved_and_exported_with_a_free_batch(folder, tmp_path):
    import keras
    import tensorflow as tf

    cg.port(small(), "tensorflow", folder, normal(2, 4))
    ported, X = load(folder), normal(5, 4)
    net = keras.Sequential([keras.Input((4,)), ported])
    net.set_weights([weight + 1 for weight in net.get_weights()])
    net.save(tmp_path / "net.keras")
    loaded = keras.models.load_model(tmp_path / "net.keras", custom_objects={"Model": type(ported)})
    assert_allclose(loaded(X), net(X))
    net.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(tmp_path / "saved")
    assert_allclose(served.serve(X), net(X), atol=1e-5)


@needs_torch
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("return torch.relu(x)", "return torch.relu(x) * 1.01", "the output Y is off"),
        ("return torch.relu(x)", "return x + (torch.relu(x) - x).detach()", "the gradient of input 0 is off"),
        ("rate=0.25", "rate=0.5", "in training mode"),
        ("import torch\n", "import no_such_module\n", "No module named 'no_such_module'"),
    ],
)
def test_wrong_code_is_caught_and_leaves_nothing(right, wrong, message, folder, monkeypatch):
    write_module = folder_module.write_module

    def write_wrongly(*args):
        module = write_module(*args)
        assert right in module.text
        return module._replace(text=module.text.replace(right, wrong))

    monkeypatch.setattr(folder_module, "write_module", write_wrongly)
    with pytest.raises(cg.NotSupportedError, match=rf"(?s)failed its check.*{message}"):
        cg.port(small(), "torch", folder, normal(20, 4))
    assert not list(folder.parent.iterdir())


@needs_torch
def test_a_folder_that_appears_meanwhile_is_kept(folder, monkeypatch):
    def make_it(*args):
        folder.mkdir()
        (folder / "model.py").write_text("mine")

    monkeypatch.setattr(folder_module, "check_folder", make_it)
    with pytest.raises(OSError, match="ported"):
        cg.port(small(), "torch", folder, normal(2, 4))
    assert [path.read_text() for path in folder.parent.glob("*/*")] == ["mine"]


def test_bad_arguments_are_refused_before_any_work(folder):
    with pytest.raises(FileExistsError, match="never overwrites"):
        cg.port(small(), "torch", folder.parent, normal(2, 4))
    with pytest.raises(FileNotFoundError, match="no folder to put"):
        cg.port(small(), "torch", folder / "deeper", normal(2, 4))
    with pytest.raises(cg.ArgumentTypeError, match="the folder is a path"):
        cg.port(small(), "torch", normal(2, 4))
    with pytest.raises(cg.NotSupportedError, match="write a model as source code"):
        cg.port(small(), "numpy", folder, normal(2, 4))
    assert not list(folder.parent.iterdir())
