"""A model in a forked worker either gives the right answer or is refused. It never hangs."""

import pytest
from support.processes import run_code

# The alarm ends a child that hangs. The matrices are large enough for a framework to use its threads.
SCRIPT = """
import contextlib, os, signal, sys
import numpy as np
import crossgrad as cg

X, W = np.ones((512, 256), "f"), np.ones((256, 256), "f")

def build():
{build}

def in_child(name, function):
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        try:
            print(name, "gives", function().max(), flush=True)
        except cg.NotSupportedError as error:
            print(name, "is refused:", str(error).replace("\\n", " "), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

with contextlib.suppress(cg.ArgumentTypeError):
    cg.wrap(None, framework={framework!r})  # loads the plugin, and computes nothing
in_child("a first use", lambda: build().predict(X))
model = build()
model.predict(X)
in_child("predict", lambda: model.predict(X))
in_child("training", lambda: model.begin_update(X)[0])
in_child("reading", lambda: next(iter(model.get_params().values())))
print("the parent gives", model.predict(X).max())
"""
FUNCTION = "    return cg.wrap(lambda p, x: x @ p['w'], framework={!r}, params={{'w': W}})"
BUILDS = {
    "tensorflow": """
    import keras
    dense = keras.layers.Dense(256, use_bias=False, kernel_initializer="ones")
    return cg.wrap(keras.Sequential([keras.Input((256,)), dense]))""",
    "jax": FUNCTION.format("jax"),
    "mxnet": """
    from crossgrad_mxnet import import_mxnet
    block = import_mxnet().gluon.nn.Dense(256, in_units=256, use_bias=False, weight_initializer="ones")
    block.initialize()
    return cg.wrap(block)""",
}


@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.needs(name, f"crossgrad_{name}")) for name in BUILDS]
)
def test_a_model_in_a_forked_worker(framework):
    output = run_code(SCRIPT.format(build=BUILDS[framework], framework=framework))
    for line in ("a first use gives 256", "reading gives 1", "the parent gives 256"):
        assert line in output
    for name in ("predict", "training"):
        (line,) = (line for line in output.splitlines() if line.startswith(name))
        if framework == "mxnet":  # it starts its threads again
            assert "gives 256" in line
        else:
            assert "is refused" in line and "fork" in line and "spawn" in line
