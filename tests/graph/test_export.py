"""A translation through its host's own exporters, with a free batch size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.networks import dense, dense_weights
from support.processes import run_code

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


# Each of these exports a model with a free batch, and returns a function that runs what it has exported.
# Only JAX must be told the `bounds` of the batch.


def through_torch_export(model, samples, folder, bounds=None):
    import torch

    layer = cg.translate(model, "torch", *samples, train=False)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(layer, (torch.tensor(samples[0]),), dynamic_shapes=shapes)
    torch.export.save(program, folder / "model.pt2")
    loaded = torch.export.load(folder / "model.pt2").module()
    return lambda X: loaded(torch.tensor(X)).detach().numpy()


def through_onnx(model, samples, folder, bounds=None):
    import onnxruntime
    import torch

    layer = cg.translate(model, "torch", *samples, train=False).eval()
    torch.onnx.export(
        layer,
        (torch.tensor(samples[0]),),
        folder / "model.onnx",
        dynamic_shapes=({0: "batch"},),
        input_names=["X"],
        external_data=False,
        verbose=False,
    )
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda X: session.run(None, {"X": X})[0]


def through_saved_model(model, samples, folder, bounds=None):
    import keras
    import tensorflow as tf

    layer = cg.translate(model, "tensorflow", *samples, train=False)
    keras.Sequential([keras.Input(samples[0].shape[1:]), layer]).export(folder / "model", verbose=False)
    loaded = tf.saved_model.load(folder / "model")
    return lambda X: loaded.serve(X).numpy()


def through_jax_export(model, samples, folder, bounds=()):
    import jax.export

    f = cg.translate(model, "jax", *samples, train=False)
    (batch,) = jax.export.symbolic_shape("batch", constraints=bounds)
    spec = jax.ShapeDtypeStruct((batch, *samples[0].shape[1:]), samples[0].dtype)
    stored = jax.export.export(jax.jit(lambda X: f(f.params, X)))(spec).serialize()
    return jax.export.deserialize(stored).call


def exporter(function, *modules):
    marks = [pytest.mark.needs(*modules)]
    if "torch" in modules:  # which has one version in both sets
        marks.append(pytest.mark.slow)
    return pytest.param(function, marks=marks, id=function.__name__.removeprefix("through_"))


TORCH = exporter(through_torch_export, "torch")
ONNX = exporter(through_onnx, "torch", "onnxscript", "onnxruntime")
SAVED_MODEL = exporter(through_saved_model, "tensorflow")
JAX = exporter(through_jax_export, "jax")


def mixed_chain():
    """It has a loop, running statistics that have moved, and statistics of each input."""
    import keras
    import torch

    nn = torch.nn
    front = nn.Sequential(nn.Conv1d(5, 6, 2), nn.BatchNorm1d(6), nn.GELU(), nn.InstanceNorm1d(6, affine=True))
    back = dense("jax", *dense_weights(4, 3, seed=0))
    model = cg.chain(front, keras.layers.GRU(4), back, cg.Dropout(0.5)).initialize(normal(3, 5, 8))
    model.begin_update(normal(6, 5, 8) * 3 + 1)
    return model


@pytest.mark.needs("torch", "tensorflow", "jax")
@pytest.mark.parametrize("export", [TORCH, ONNX, SAVED_MODEL, JAX])
def test_a_mixed_chain_is_exported_with_a_free_batch(export, tmp_path):
    model = mixed_chain()
    run = export(model, [normal(3, 5, 8)], tmp_path)
    for batch in (1, 2, 9):
        X = normal(batch, 5, 8)
        assert_allclose(run(X), model.predict(X), atol=1e-5)


# A branch on the batch size, the sizes of the samples, bounds that hold for the first, and other sizes.
BRANCHES = {
    "one": (lambda n: n == 1, [3], ["batch >= 2"], [1]),
    "large": (lambda n: n > 5, [3, 8], ["batch <= 5"], [6, 9]),
    "four": (lambda n: n == 4, [3, 4], ["batch <= 3"], [4]),
}


def branching(test):
    return cg.wrap(lambda x: x * 2 if test(x.shape[0]) else -x, framework="torch")


@pytest.mark.needs("torch")
@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize("export", [TORCH, ONNX, JAX])
def test_an_export_of_one_side_of_a_branch_fails_on_the_other(export, branch, tmp_path):
    test, batches, bounds, others = BRANCHES[branch]
    run = export(branching(test), [normal(batch, 4) for batch in batches], tmp_path, bounds)
    assert_allclose(run(normal(2, 4)), -normal(2, 4))
    for batch in others:
        with pytest.raises(Exception, match=r"out of (range|data bounds)|Guard failed|refining shapes"):
            run(normal(batch, 4))


@pytest.mark.needs("torch", "tensorflow")
@pytest.mark.parametrize("branch", BRANCHES)
def test_a_saved_model_holds_both_sides_of_a_branch(branch, tmp_path):
    test, batches, _, others = BRANCHES[branch]
    model = branching(test)
    run = through_saved_model(model, [normal(batch, 4) for batch in batches], tmp_path)
    for batch in (2, *others):
        assert_allclose(run(normal(batch, 4)), model.predict(normal(batch, 4)))


@pytest.mark.needs("torch", "jax")
@pytest.mark.parametrize("branch", BRANCHES)
def test_jax_asks_for_bounds_that_decide_a_branch(branch, tmp_path):
    test, batches, _, _ = BRANCHES[branch]
    with pytest.raises(cg.ShapeError, match=r"`constraints`.*where"):
        through_jax_export(branching(test), [normal(batch, 4) for batch in batches], tmp_path)


def exported_pair(layer, exporter_name):
    """Export a layer of two inputs, each with a free batch, and return a function that runs the result."""
    import torch

    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, a, b):
            return self.layer(a, b)

    example, shapes = (torch.ones(3, 4), torch.ones(3, 4)), [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Pair().eval(), example, dynamic_shapes=shapes)
    if exporter_name == "torch":
        return lambda a, b: program.module()(torch.tensor(a), torch.tensor(b)).numpy()
    onnx = torch.onnx.export(program, verbose=False)
    return lambda a, b: onnx(torch.tensor(a), torch.tensor(b))[0].numpy()


@pytest.mark.needs("torch", "onnxscript", "onnxruntime")
@pytest.mark.parametrize("exporter_name", ["torch", "onnx"])
def test_an_export_fails_where_axes_that_must_agree_do_not(exporter_name):
    def add_or_subtract(a, b):
        return a + b if a.shape[0] == b.shape[0] else a - b

    source = cg.wrap(add_or_subtract, framework="torch")
    layer = cg.translate(source, "torch", (normal(3, 4), normal(3, 4)), train=False)
    run = exported_pair(layer, exporter_name)
    for batch in (1, 5):
        assert_allclose(run(normal(batch, 4), np.zeros((batch, 4), "f")), normal(batch, 4))
    with pytest.raises(Exception, match=r"out of (range|data bounds)|Guard failed|Shape mismatch"):
        run(normal(5, 4), normal(1, 4))


@pytest.mark.needs("torch", "onnxscript", "onnxruntime")
def test_dropout_that_draws_in_inference_still_draws_in_onnx(tmp_path):
    from torch.nn import functional

    source = cg.wrap(lambda x: functional.dropout(x * 3, 0.25, training=True) + 1, framework="torch")
    Y = through_onnx(source, [normal(3, 100)], tmp_path)(np.ones((200, 100), "f"))
    assert_allclose(np.unique(Y), [1, 5])
    assert np.mean(Y == 1) == pytest.approx(0.25, abs=0.03)  # ten standard deviations


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_jit_trace_is_refused_as_it_forgets_branches():
    import torch

    layer = cg.translate(branching(lambda n: n == 1), "torch", normal(3, 4))
    with pytest.raises(cg.NotSupportedError, match=r"Use torch\.export\.export"):
        torch.jit.trace(layer, torch.ones(3, 4))


@pytest.mark.needs("torch", "transformers", "onnxscript", "onnxruntime")
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_transformer_is_exported_with_a_free_batch_and_length(name):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, vocab_size=50, use_cache=False, **sizes)
    source = transformers.AutoModel.from_config(config).eval()

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long).tril(length // 2)
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = cg.translate(source, "torch", inputs(3, 5), inputs(2, 7), train=False)

        def forward(self, input_ids, attention_mask):
            return self.layer(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    shapes = [{0: "batch", 1: "length"}] * 2
    onnx = torch.onnx.export(
        Encoder().eval(), tuple(inputs(3, 5).values()), dynamic_shapes=tuple(shapes), verbose=False
    )
    for X in (inputs(1, 4), inputs(4, 9)):
        assert_allclose(onnx(*X.values())[0], source(**X).last_hidden_state.detach(), atol=1e-5)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("shape", ["3, 4", "batch, 4"])
def test_jax_export_of_an_embedded_model_names_translate(shape):
    import jax.export

    f = cg.embed(cg.Linear(2, n_in=4), "jax")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    with pytest.raises(cg.NotSupportedError, match=r"cannot export it\. Put cg\.translate"):
        jax.export.export(jax.jit(lambda X: f(f.params, X)))(spec)


@pytest.mark.needs("torch", "tensorflow", "mxnet", "sklearn", "onnxscript", "onnxruntime")
def test_the_demo_keeps_its_accuracy_as_one_onnx_file(tmp_path):
    from crossgrad._cli import digits

    training, test = digits.load_digits()
    cg.seed(0)
    model = digits.build_model(["torch", "tensorflow", "mxnet"], training)
    list(digits.train(model, training))
    through_onnx(model, [training.X[:4]], tmp_path)
    np.save(tmp_path / "X.npy", test.X)
    run_code(
        """
        import numpy as np, onnxruntime
        (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"X": np.load("X.npy")})
        np.save("logits.npy", logits)
        """,
        without=["crossgrad", "torch", "tensorflow", "keras", "mxnet"],
        cwd=tmp_path,
    )
    logits = np.load(tmp_path / "logits.npy")
    assert_allclose(logits, model.predict(test.X), atol=1e-3)
    assert np.mean(logits.argmax(axis=1) == test.Y) == digits.accuracy(model, test) > 0.95
