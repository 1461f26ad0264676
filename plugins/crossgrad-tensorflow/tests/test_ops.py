import pytest
import tensorflow as tf

import crossgrad as cg
from crossgrad.testing.ops import CASES, OpsConformance


class TestOps(OpsConformance):
    framework = "tensorflow"

    @pytest.mark.parametrize("case", [case for case in CASES if case.batches], ids=lambda case: case.name)
    def test_unknown_batch_sizes(self, ops, case):
        operands = case.operands(True)
        arrays = self.natives(ops, operands)
        signature = [
            tf.TensorSpec((None,) * len(arg.batch) + arg.shape, x.dtype)
            for arg, x in zip(case.args, arrays, strict=True)
        ]
        traced = tf.function(lambda *xs: case.call(ops, *xs), signature, autograph=False)
        self.check_results(ops, traced(*arrays), case.expected(operands, True))


ops = cg.get_ops("tensorflow")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tape_in_the_users_own_function_with_an_unknown_length(jit_compile):
    w = ops.variable([1.0, 2.0])

    @tf.function(input_signature=[tf.TensorSpec((None, None, 2))], jit_compile=jit_compile)
    def gradient(x):
        ops = cg.get_ops(x)
        with tf.GradientTape() as tape:
            _, total = ops.rnn(lambda x, total: (x, total + x * w), x, ops.zeros((ops.shape(x)[0], 2)))
            loss = ops.sum(total) + ops.sum(ops.take(w, [0, 0]))
        return tape.gradient(loss, w)

    assert gradient(tf.ones((3, 4, 2))).numpy().tolist() == [14, 12]


def test_function_traces_once_for_each_shape():
    shapes = []
    traced = ops.function(lambda x: shapes.append(ops.shape(x)) or ops.exp(x))
    for n in (2, 2, 3, 2):
        traced(ops.ones(n))
    assert shapes == [(2,), (3,)]


def test_gradients_nest():
    assert ops.grad(ops.grad(lambda x: x**3))(2.0) == 12


@pytest.mark.parametrize(
    "name", ["exp", "tanh", "log", "log1p", "sqrt", "square", "relu", "softplus", "sigmoid"]
)
def test_an_eager_tape_sees_the_quick_path(name):
    x, function = tf.constant(0.7, tf.float64), getattr(ops, name)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    slope = (function(x + 1e-6) - function(x - 1e-6)) / 2e-6
    assert float(tape.gradient(y, x)) == pytest.approx(float(slope))


@pytest.mark.parametrize("compile", [False, "auto", True])
def test_a_wrapped_function_draws_from_its_models_generator(compile):
    ops = cg.get_ops("tensorflow")

    def build():
        def dropped(params, x):
            return ops.map(lambda row: ops.dropout(row * params["w"], 0.5), x)

        return cg.wrap(dropped, framework="tensorflow", params={"w": tf.ones(64)}, compile=compile)

    X, model, optimizer = tf.ones((3, 64)), build(), cg.SGD(0.1)
    rows = [row.tobytes() for _ in range(4) for row in model.begin_update(X)[0].numpy()]
    assert len(set(rows)) == 12
    resumed = build().from_bytes(model.to_bytes(optimizer=optimizer), optimizer=cg.SGD(0.1))
    assert (resumed.begin_update(X)[0].numpy() == model.begin_update(X)[0].numpy()).all()
