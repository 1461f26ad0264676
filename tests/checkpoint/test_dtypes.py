"""Files whose dtypes are not the model's."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import holding, join, small, step, values
from support.networks import as_model, dense, dense_weights, needing

import crossgrad as cg
from crossgrad._checkpoint.casting import holds_every_value
from crossgrad.plugin import numpy_dtype

FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
FRAMEWORKS = ("numpy", "torch", "tensorflow", "jax", "mxnet", "thinc")


def network(framework, seed):
    return as_model(dense(framework, *dense_weights(3, 2, seed)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("framework", [needing(name) for name in FRAMEWORKS])
def test_half_precision_weights_load_into_a_float32_model(framework, dtype):
    half = {
        name: array.astype(numpy_dtype(dtype)) for name, array in network(framework, 1).get_params().items()
    }
    for data in (safetensors.numpy.save(half), holding(half).to_bytes()):
        loaded = network(framework, 2).from_bytes(data)
        assert values(loaded) == values(holding({name: array.astype("f") for name, array in half.items()}))


@pytest.mark.parametrize("narrow", ["float16", "bfloat16", *FLOAT8.values()])
def test_a_cast_is_allowed_only_if_every_value_survives_it(narrow):
    size = numpy_dtype(narrow).itemsize
    with np.errstate(all="ignore"):
        exact = np.arange(256**size, dtype=f"u{size}").view(numpy_dtype(narrow)).astype("d")
        for wide in ("float16", "bfloat16", "float32", *FLOAT8.values()):
            survives = np.array_equal(exact.astype(numpy_dtype(wide)).astype("d"), exact, equal_nan=True)
            assert holds_every_value(wide, narrow) == survives, wide


@pytest.mark.parametrize(
    ("in_file", "in_model", "loads"),
    [("i4", "i8", True), ("u1", "i2", True), ("i8", "i4", False), ("i1", "f4", False), ("f2", "c8", False)],
)
def test_integers_widen_and_no_number_changes_its_kind(in_file, in_model, loads):
    model, data = (
        holding({"w": np.zeros(2, in_model)}),
        holding({"w": np.array([3, 100], in_file)}).to_bytes(),
    )
    if loads:
        assert values(model.from_bytes(data)) == values(holding({"w": np.array([3, 100], in_model)}))
    else:
        with pytest.raises(cg.CheckpointError, match="in the model and"):
            model.from_bytes(data)


def test_a_wider_file_is_refused_with_advice_that_works():
    model = holding({"w": np.zeros(2, ml_dtypes.bfloat16)})
    with pytest.raises(cg.CheckpointError, match="would be rounded") as raised:
        model.from_bytes(holding({"w": np.ones(2, "f")}).to_bytes())
    assert "strict=False" not in str(raised.value)


@pytest.mark.parametrize(("code", "dtype"), FLOAT8.items())
def test_every_float8_of_safetensors_loads(code, dtype):
    stored = np.array([0.5, 2, 8]).astype(numpy_dtype(dtype))
    data = join({"w": {"dtype": code, "shape": [3], "data_offsets": [0, 3]}}, stored.tobytes())
    for target in (stored.dtype, np.dtype("f")):
        loaded = holding({"w": np.ones(3, target)}).from_bytes(data).get_params()["w"]
        assert (loaded.dtype, loaded.astype("f").tolist()) == (target, [0.5, 2, 8])


def test_a_quantized_weight_is_not_loaded_without_its_scale():
    stored = {"w": np.full(2, 448, ml_dtypes.float8_e4m3fn), "w_scale_inv": np.full(1, 1e-3, "f")}
    model = holding({"w": np.ones(2, "f")})
    with pytest.warns(cg.CrossgradWarning, match="wrong without its scale"):
        model.from_bytes(holding(stored).to_bytes(), strict=False)
    assert model.get_params()["w"].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", list(FLOAT8.values())[:4])
@pytest.mark.parametrize("framework", [needing(name) for name in ("torch", "tensorflow", "jax")])
def test_float8_arrays_convert(framework, dtype):
    for array in (np.array([[0.5, -2, 3]]).astype(numpy_dtype(dtype)), np.array(2, numpy_dtype(dtype))):
        converted = cg.convert(array, framework)
        assert dtype in str(converted.dtype)
        back = cg.convert(converted, "numpy")
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_a_run_resumes_in_a_wider_dtype():
    model, optimizer, fresh = small(1), cg.Adam(0.1, averages=True), cg.Adam(0.1, averages=True)
    data = step(model, optimizer, 3).to_bytes(optimizer=optimizer)
    expected = step(model, optimizer, 2).get_params()
    with cg.use_ops("numpy", floatx="float64"):
        wide = small(2)
    for name, array in step(wide.from_bytes(data, optimizer=fresh), fresh, 2).get_params().items():
        assert array.dtype == "d"
        np.testing.assert_allclose(array, expected[name], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
class TestOwnFilesInHalfPrecision:
    @pytest.mark.needs("torch")
    def test_torch(self, dtype, tmp_path):
        import torch

        saved = torch.nn.Linear(3, 2, dtype=getattr(torch, dtype))
        torch.save(saved.state_dict(), tmp_path / "half.pt")
        loaded = cg.wrap(torch.nn.Linear(3, 2)).from_disk(tmp_path / "half.pt")
        assert values(loaded) == values(cg.wrap(saved.float()))

    @pytest.mark.needs("tensorflow")
    @pytest.mark.parametrize("name", ["half.weights.h5", "half.keras"])
    def test_keras(self, dtype, name, tmp_path):
        import keras

        saved, model = (
            keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype=each)])
            for each in (dtype, "float32")
        )
        (saved.save if name.endswith("keras") else saved.save_weights)(tmp_path / name)
        cg.wrap(model).from_disk(tmp_path / name)
        np.testing.assert_array_equal(model.get_weights()[0], saved.get_weights()[0].astype("f"), strict=True)

    @pytest.mark.needs("jax", "equinox")
    def test_equinox(self, dtype, tmp_path):
        import equinox as eqx
        import jax

        saved = eqx.nn.Linear(3, 2, dtype=numpy_dtype(dtype), key=jax.random.key(0))
        eqx.tree_serialise_leaves(tmp_path / "half.eqx", saved)
        loaded = cg.wrap(eqx.nn.Linear(3, 2, key=jax.random.key(1))).from_disk(tmp_path / "half.eqx")
        np.testing.assert_array_equal(loaded.native.weight, saved.weight.astype("f"), strict=True)


@pytest.mark.needs("mxnet")
def test_gluons_own_file_in_half_precision(tmp_path):
    saved = network("mxnet", 1).native
    saved.cast("float16")
    saved.save_parameters(str(tmp_path / "half.params"))
    loaded = network("mxnet", 2).from_disk(tmp_path / "half.params").get_params()["weight"]
    np.testing.assert_array_equal(loaded, saved.weight.data().asnumpy().astype("f"), strict=True)
