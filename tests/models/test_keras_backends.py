"""A run that moves from one of Keras's back ends to the next equals one that stays on TensorFlow."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from support.processes import run_code

import crossgrad as cg

pytestmark = pytest.mark.needs("crossgrad_keras", "tensorflow", "jax", "torch")
TESTS = Path(__file__).parent.parent


def go_on_in(backend, source, folder):
    """The new process has neither TensorFlow nor the third back end."""
    code = f"""
        import runpy, sys
        sys.argv = ["", {str(source)!r}, {str(folder)!r}]
        runpy.run_module("support.keras_backends", run_name="__main__")
    """
    others = {"tensorflow", "tf_keras", "jax", "torch"} - {backend}
    run_code(code, without=tuple(others), path=[TESTS], KERAS_BACKEND=backend)
    return json.loads((folder / "values.json").read_text())


@pytest.mark.slow
def test_checkpoints_and_keras_files_resume_on_the_next_back_end(tmp_path):
    from support import keras_backends

    keras_backends.start(tmp_path)
    stayed = moved = tmp_path
    for step, backend in enumerate(["jax", "torch", "tensorflow"]):
        expected = keras_backends.go_on(stayed, stayed := tmp_path / f"stayed-{step}")
        if backend == "tensorflow":
            found = keras_backends.go_on(moved, tmp_path / backend)
        else:
            found = go_on_in(backend, moved, moved := tmp_path / backend)
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert_allclose(found[name], value, rtol=1e-3, atol=1e-4, err_msg=f"{name} on {backend}")


def test_on_tensorflow_the_name_keras_leads_to_that_plugin():
    import keras

    assert cg.wrap(keras.layers.Dense(2), framework="keras").framework == "tensorflow"
    guest = cg.Linear(2, n_in=3)
    assert type(cg.embed(guest, "keras")) is type(cg.embed(guest, "tensorflow"))
