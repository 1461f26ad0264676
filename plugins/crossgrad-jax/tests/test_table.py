import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

from crossgrad.graph import OPERATIONS
from crossgrad.testing.tables import CASES, TableConformance
from crossgrad_jax import _table


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These tests compile hundreds of small programs and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


class TestTable(TableConformance):
    framework = "jax"
    compile = True
    other_floats = ()
    # These would compile each case again. Symbolic shapes in half precision stand in for them below.
    test_other_lengths = test_other_floats = None


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


# Most operations on each element are one call of the framework's own function, so their edges are enough.
EDGES_AND_ARRAYS = [
    case for case in CASES if case.name != case.operation or not OPERATIONS[case.operation].is_elementwise
]


@each_of([case for case in EDGES_AND_ARRAYS if TestTable().trial(case).inputs])
@pytest.mark.slow
def test_second_derivatives_forward_mode_and_vmap(case):
    trial = TestTable().trial(case)
    inputs, directions = [trial.operands[index] for index in trial.inputs], trial.directions

    def outputs(inputs):
        given = dict(zip(trial.inputs, inputs, strict=True))
        return trial(*(given.get(index, jnp.asarray(x)) for index, x in enumerate(trial.operands)))

    def loss(inputs):
        pairs = zip(outputs(inputs), trial.cotangents, strict=True)
        return sum((y * weights).sum() for y, weights in pairs if weights is not None)

    def derivatives(inputs):
        gradients, pull_back = jax.vjp(jax.grad(loss), inputs)
        if case.operation == "custom_gradient":
            return gradients, pull_back(directions)[0], None
        _, tangents = jax.jvp(lambda xs: [y.astype(float) for y in outputs(xs)], [inputs], [directions])
        return gradients, pull_back(directions)[0], tangents

    # The other member of each batch has its elements in reverse order.
    batches = [np.stack([np.flip(x), x]) for x in inputs]
    results = jax.device_get(jax.jit(jax.vmap(derivatives))(batches))
    gradients, curvatures, tangents = jax.tree.map(lambda batch: batch[1, ...], results)
    trial.check_gradients(gradients)
    trial.check_curvatures(curvatures)
    if tangents is not None:
        trial.check_tangents(tangents)


def test_a_custom_gradient_refuses_forward_mode():
    trial = TestTable().trial(next(case for case in CASES if case.name == "custom_gradient-identity"))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(trial, trial.operands, trial.directions)


@each_of([case for case in CASES if not case.name.endswith("integers")])
def test_symbolic_shapes_and_half_precision_keep_the_graphs_types(case):
    trial = TestTable().trial(case, "bfloat16")
    scope = jax.export.SymbolicScope(["m >= 5"])

    def abstract(value):
        shape = jax.export.symbolic_shape(", ".join(map(str, value.shape)), scope=scope)
        return jax.ShapeDtypeStruct(shape, _table.as_dtype(value.dtype.name))

    found = jax.eval_shape(trial, *map(abstract, trial.graph.body.inputs))
    for y, value in zip(found, trial.graph.outputs, strict=True):
        assert (y.ndim, y.dtype) == (value.ndim, _table.as_dtype(value.dtype.name))


@pytest.mark.parametrize("index", [3, -1])
def test_looking_up_integers_out_of_range(index):
    def take(indices):
        return _table.take(jnp.arange(3), indices, axis=0)

    with pytest.raises(IndexError, match="out of range"):
        take(jnp.array([0, index]))
    assert jax.jit(take)(jnp.array([0, index])).tolist() == [0, jnp.iinfo("int32").min]
