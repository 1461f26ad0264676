"""A run that moves from one of Keras's back ends to the next equals one that stays on TensorFlow."""

import json
import textwrap
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from support.processes import run, run_code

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


@pytest.mark.slow
@pytest.mark.needs("sklearn", "tqdm")
def test_tensorflows_own_models_work_while_keras_is_on_another_back_end(tmp_path):
    code = """
        import numpy as np, tensorflow as tf, torch
        import crossgrad as cg
        from crossgrad._cli import main

        def dropping(x):
            return tf.nn.dropout(x, 0.5)

        saved = tf.Module()
        saved.__call__ = tf.function(dropping, input_signature=[tf.TensorSpec([None])])
        tf.saved_model.save(saved, "saved")
        with_ops = cg.wrap(lambda x: cg.get_ops(x).dropout(x, 0.5), framework="tensorflow")
        for guest in (with_ops, tf.saved_model.load("saved")):
            layer, x = cg.embed(guest, "torch"), torch.ones(200, requires_grad=True)
            outputs = []
            for seed in (0, 1, 0):
                torch.manual_seed(seed)
                outputs.append(layer(x))
            assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])
            assert torch.equal(torch.autograd.grad(outputs[1].sum(), x)[0], outputs[1])
        main(["demo", "--stages", "torch", "tensorflow"])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))  # TensorFlow reads a function's source
    output = run("script.py", cwd=tmp_path, KERAS_BACKEND="torch")
    assert "same answer for 449 of 449 digits" in output
    assert float(output.partition("test accuracy: ")[2].split()[0]) >= 0.9


def test_on_tensorflow_the_name_keras_leads_to_that_plugin():
    import keras

    assert cg.wrap(keras.layers.Dense(2), framework="keras").framework == "tensorflow"
    guest = cg.Linear(2, n_in=3)
    assert type(cg.embed(guest, "keras")) is type(cg.embed(guest, "tensorflow"))
