"""What a trace of TensorFlow could get silently wrong. Each is either translated faithfully or refused."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from support.translation import assert_same, hosts_but, run_in_host

import crossgrad as cg

pytestmark = pytest.mark.needs("torch", "crossgrad_torch")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def wrapped(function, **options):
    return cg.wrap(function, framework="tensorflow", **options)


def translated_freely(model, *samples, host="torch", train=False):
    translated = cg.translate(model, host, *samples or [normal(3, 4)], train=train)
    assert not translated._program.limits
    return translated


def causes(model, **options):
    with pytest.raises(cg.TranslationError) as raised:
        cg.translate(model, "torch", normal(3, 4), **options)
    return list(raised.value.causes)


def assert_refused(model, pattern, **options):
    with pytest.raises(cg.TranslationError, match=pattern):
        cg.translate(model, "torch", normal(3, 4), **options)


# Gradients


@tf.custom_gradient
def log1pexp(x):
    power = tf.exp(x)
    return tf.math.log(1 + tf.minimum(power, 1e30)), lambda grad: grad * (1 - 1 / (1 + power))


@tf.custom_gradient
def reversed_and_clipped(x, y):
    return (x * y, x), lambda first, second: (-first * y + tf.clip_by_value(second, -0.1, 0.1), None)


@pytest.mark.parametrize("host", hosts_but("tensorflow"))
def test_custom_gradients_carry_over(host):
    def function(params, x):
        @tf.custom_gradient
        def scaled(x):
            def backward(grad, variables):
                return grad * params["w"] * 2, [tf.reduce_sum(grad * x, 0) * 3]

            return x * params["w"], backward

        in_loop = tf.map_fn(tf.grad_pass_through(tf.round), x)
        return (
            log1pexp(x),
            reversed_and_clipped(x, tf.sin(x)),
            scaled(x),
            in_loop,
            tf.nn.silu(x, beta=x[0, 0]),
        )

    model = wrapped(function, params={"w": normal(4)})
    assert_same(translated_freely(model, host=host), host, model, normal(6, 4))


def test_a_custom_gradient_keeps_its_stability_and_has_a_second_derivative():
    import torch

    layer = translated_freely(wrapped(log1pexp))
    x = torch.tensor([[100.0, 0.0, 1.0, -1.0]], requires_grad=True)
    (first,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    sigmoid = torch.sigmoid(x).detach()
    assert_allclose(first.detach(), sigmoid, 1e-6)
    assert_allclose(second[0, 1:], (sigmoid * (1 - sigmoid))[0, 1:], 1e-5)


@pytest.mark.filterwarnings("ignore:.*no memory is saved")
def test_silu_and_recomputation_become_plain_operations():
    dense = layers.Dense(4, activation="silu")
    dense.build((None, 4))

    class Recomputed(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense = dense

        def call(self, x):
            outside = tf.sin(x)
            return tf.recompute_grad(lambda y: self.dense(y) * outside)(x)

    model = cg.wrap(Recomputed(), compile=False)
    translated = translated_freely(model)
    names = {node.op for node in translated._program.variants[-1].graph.body.walk()}
    assert "silu" in names and "custom_gradient" not in names
    assert_same(translated, "torch", model, normal(6, 4))


def test_a_graph_that_already_recomputes_is_refused():
    function = tf.function(lambda x: tf.recompute_grad(tf.sin)(x))
    concrete = function.get_concrete_function(tf.TensorSpec(None))
    assert_refused(wrapped(lambda x: concrete(x)), "tf.recompute_grad in it")


def test_an_overridden_gradient_is_refused():
    @tf.function
    def straight_through(x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
            return tf.round(x)

    assert_refused(wrapped(straight_through), "overrides the gradient of Round")


class AddsLoss(keras.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(x))
        return x


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: layers.Dense(2, kernel_regularizer="l2"), "loss of its own"),
        (lambda: layers.Dense(2, activity_regularizer="l1"), "loss of its own"),
        (AddsLoss, "loss of its own"),
        (lambda: layers.Dense(2, kernel_constraint="non_neg"), "'kernel' has a constraint"),
    ],
    ids=["regularizer", "activity", "add_loss", "constraint"],
)
def test_losses_and_constraints_are_refused(make, cause):
    assert_refused(cg.wrap(make(), compile=False), cause)


def test_a_write_to_a_weight_is_refused():
    def function(params, x):
        params["w"].assign(tf.maximum(params["w"], -100))  # which changes nothing, for now
        return x * params["w"]

    assert_refused(wrapped(function, params={"w": normal(4)}), "writes to its own weight 'w'")


def test_the_normal_quantile_keeps_its_lower_tail():
    translated = translated_freely(wrapped(tf.math.ndtri), np.full((3, 4), 0.3, "f"))
    x = np.array([[1e-30, 1e-9, 1e-3, 0.7]], "f")
    (found,), *_ = run_in_host(translated, "torch", x)
    assert_allclose(found, scipy.special.ndtri(x), rtol=1e-5)


# Sizes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 7 else x,
        lambda x: x / (x.shape.as_list()[0] or 1),
        lambda x: tf.concat([x, -x], 0)[: next(iter(x.shape))],
        lambda x: x if x.shape != (7, 4) else x * 2,
        tf.function(lambda x: x * 2 if x.shape[0] == 7 else x),
    ],
    ids=["branch", "or", "slice", "whole shape", "in a tf.function"],
)
def test_using_a_static_length_fixes_it(function):
    translated = cg.translate(wrapped(function, compile=False), "torch", normal(3, 4), train=False)
    assert "test_trace_traps.py" in translated._program.limits[0]
    assert "x.shape" in translated._program.limits[0]
    assert_allclose(run_in_host(translated, "torch", normal(3, 4))[0][0], function(tf.constant(normal(3, 4))))
    with pytest.raises(cg.ShapeError):
        run_in_host(translated, "torch", normal(7, 4))


def test_unpacking_a_static_length_leaves_it_free():
    def function(x):
        _, width = x.shape
        return tf.reshape(x, (-1, 2, width // 2)) * x.shape[-1]

    model = wrapped(function)
    assert_same(translated_freely(model), "torch", model, normal(7, 4))


def test_a_branch_or_an_assertion_on_a_size_becomes_a_condition():
    def function(x):
        tf.debugging.assert_less(tf.shape(x)[0], 20)
        return tf.cond(tf.shape(x)[0] > 8, lambda: x * 2, lambda: -x)

    model = wrapped(function)
    translated = translated_freely(model, normal(3, 4), normal(10, 4))
    for rows in (6, 15):
        assert_same(translated, "torch", model, normal(rows, 4))
    with pytest.raises(cg.ShapeError):
        run_in_host(translated, "torch", normal(25, 4))


# Refusals


def test_every_cause_is_named_with_its_place():
    stray = tf.Variable(1.0, trainable=False)

    class Troubled(keras.Layer):
        def call(self, x):
            a = tf.ensure_shape(tf.py_function(tf.sin, [x], x.dtype), (None, 4))
            b = tf.cond(tf.reduce_sum(a) > 0, lambda: tf.math.bessel_i0e(x), lambda: x)
            c = tf.while_loop(lambda y: tf.reduce_max(y) > 1, lambda y: [y / 2], [x])[0]
            tf.debugging.assert_less(x, 100.0)
            return b + c * stray + tf.reduce_sum(tf.boolean_mask(x, x > 0))

    found = causes(keras.Sequential([layers.Dense(4), Troubled(name="troubled")]), train=False)
    expected = [
        "tf.py_function", "branches on a tensor's value", "BesselI0e", "loop that ends by a tensor's value",
        "asserts something", "not its own", "Where",
    ]  # fmt: skip
    for words in expected:
        (cause,) = [cause for cause in found if words in cause]
        assert "test_trace_traps.py:" in cause
    assert len(found) == len(expected)
    assert "troubled" in found[0]


@pytest.mark.filterwarnings("ignore::crossgrad.CrossgradWarning")
def test_a_python_branch_on_a_value_is_refused():
    assert_refused(wrapped(lambda x: x if x[0, 0] > 0 else -x), r"test_trace_traps.py:\d+.*tensor's value")


def test_a_branch_on_a_value_is_refused_though_the_model_catches_its_error():
    def function(x):
        try:
            is_large = bool(tf.reduce_max(x) > 100)
        except TypeError:
            is_large = False
        return x / 2 if is_large else x

    assert_refused(wrapped(function), "branches or loops in Python", train=False)


def test_python_state_is_refused():
    class Counting(keras.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            return x * min(self.calls, 1)

    assert_refused(Counting(), "each call changes self.calls")
    assert_refused(wrapped(lambda x: x + 0 * np.random.rand()), "NumPy's global random generator")


# Draws


class Drawing(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.seeds = keras.random.SeedGenerator()
        self.generator = tf.random.Generator.from_seed(0)

    def call(self, x):
        return self.function(self, x)


def outputs_of_two_calls(function, rows=50):
    translated = translated_freely(cg.wrap(Drawing(function)), train=True)
    assert not dict(translated.state_dict())
    return [run_in_host(translated, "torch", normal(rows, 4), train=True, seed=i)[0] for i in range(2)]


def test_each_kind_of_draw_has_its_distribution():
    def draws(self, x):
        shape = tf.shape(x)
        return [
            tf.random.uniform(shape, 1, 3),
            tf.random.normal(shape, 1, 2),
            tf.random.truncated_normal(shape),
            tf.random.uniform(shape, -1, 3, tf.int32),
            keras.random.randint(shape, 0, 10, seed=self.seeds),
            keras.random.truncated_normal(shape, stddev=2),
            self.generator.normal(shape),
            self.generator.uniform(shape),
            tf.function(lambda x: tf.nn.dropout(tf.ones_like(x), 0.2))(x),
        ]

    first, second = outputs_of_two_calls(draws, rows=50_000)
    means = [2, 1, 0, 0.5, 4.5, 0, 0, 0.5, 1]
    deviations = [3**-0.5, 2, 0.8796, 1.25**0.5, 8.25**0.5, 2 * 0.8796, 1, 12**-0.5, 0.5]
    for one, other, mean, deviation in zip(first, second, means, deviations, strict=True):
        assert_allclose([one.mean(), one.std()], [mean, deviation], atol=0.02 * deviation)
        assert (one != other).any()


def test_a_seed_decides_which_draws_are_the_same():
    def draws(self, x):
        seed = self.seeds.next()
        parts = tf.random.split(seed)
        seeds = [seed, seed + 0, self.seeds.next(), parts[0], parts[1]]
        masks = [tf.nn.experimental.stateless_dropout(x, 0.5, seed) for seed in seeds]
        return [tf.random.stateless_normal([4], [1, 2]) + 0 * x, *masks]

    (constant, one, same, *others), (constant_again, one_again, *_) = outputs_of_two_calls(draws)
    assert_array_equal(constant[0], tf.random.stateless_normal([4], [1, 2]))
    assert_array_equal(constant, constant_again)
    assert_array_equal(one, same)
    assert len({mask.tobytes() for mask in (one, one_again, *others)}) == 5


def test_a_loop_draws_anew_only_if_its_seed_changes():
    def draws(self, x):
        seed = self.seeds.next()

        def step(row):
            return tf.random.stateless_normal([4], seed), keras.random.normal([4], seed=self.seeds)

        return tf.map_fn(step, x, fn_output_signature=(tf.float32, tf.float32))

    (same, fresh), (same_again, _) = outputs_of_two_calls(draws)
    assert len(np.unique(same, axis=0)) == 1
    assert len(np.unique(fresh, axis=0)) == len(fresh)
    assert (same != same_again).any()


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda self, x: tf.random.stateless_normal([4], tf.argmax(x)[:2]), "seed from a tensor's values"),
        (lambda self, x: x + tf.cast(self.seeds.next()[1], x.dtype), "state for something other"),
        (lambda self, x: tf.random.stateless_normal([4], self.seeds.state.value + 0), "does not advance"),
        (lambda self, x: tf.nn.dropout(x, 0.5, seed=1) + tf.nn.dropout(x, 0.5, seed=1), "the same `seed`"),
        (lambda self, x: keras.random.gamma([4], 1.0, seed=self.seeds), "Gamma"),
        (lambda self, x: tf.random.stateless_poisson([4], self.seeds.next(), 1.0), "Poisson"),
    ],
    ids=["from values", "as a number", "unmoved", "shared", "gamma", "poisson"],
)
def test_draws_that_a_host_cannot_make_are_refused(function, cause):
    assert_refused(cg.wrap(Drawing(function), compile=False), cause, train=False)


def test_setting_the_global_seed_before_a_draw_is_refused():
    def function(x):
        tf.random.set_seed(3)
        return x + tf.random.normal([4])

    assert_refused(wrapped(function, compile=False), "it calls tf.random.set_seed", train=False)


def test_checking_neither_uses_nor_spoils_the_sources_traces():
    inner = tf.function(lambda x: tf.nn.dropout(x, 0.5))
    model = cg.wrap(keras.Sequential([layers.Dropout(0.5), layers.Lambda(inner, output_shape=(4,))]))
    ones = np.ones((500, 4), "f")
    model.initialize(ones).begin_update(ones)
    shape_methods = dict(vars(tf.TensorShape))
    translated_freely(model, train=True)
    assert dict(vars(tf.TensorShape)) == shape_methods
    for X in (ones, ones[..., None]):
        assert 0.15 < (model.begin_update(X)[0] != 0).mean() < 0.35


def test_layers_with_one_seed_draw_alike():
    x = keras.Input((64,))
    first, same, other = (layers.Dropout(0.5, seed=seed) for seed in (4, 4, 5))
    ones = np.ones((3, 64), "f")
    translated = translated_freely(keras.Model(x, [first(x), same(x), other(x)]), ones, train=True)
    (image, mask, unrelated), *_ = run_in_host(translated, "torch", ones, train=True)
    assert_array_equal(image, mask)
    assert (image != unrelated).any()
