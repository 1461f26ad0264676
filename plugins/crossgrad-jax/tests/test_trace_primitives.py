"""Each family of primitives, translated with free sizes and compared with JAX at other sizes and at ties."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from support.jax_sources import floats, operations_of, quick_compiles, unchecked  # noqa: F401
from support.translation import assert_same

import crossgrad as cg

pytestmark = pytest.mark.needs("torch", "crossgrad_torch")


def ties(*shape):
    """Return halves from -2 to 2, among which are zeros, bounds and equal neighbours."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype("f") / 2


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype("i")


def check(cases, sample, other):
    """Trace all cases at once, compare them on the other input, and return the graph's operations.

    Each case has its own copy of the first input, so that no gradient hides behind another's.
    """

    def from_stack(stack, *rest):
        pairs = zip(cases.items(), jnp.unstack(stack, axis=-1), strict=True)
        return {name: case(copy, *rest) for (name, case), copy in pairs}

    def stacked(first, *rest):
        return cg.ArgsKwargs((np.repeat(first[..., None], len(cases), -1), *rest))

    model = cg.wrap(from_stack, framework="jax")
    translated = unchecked(model, "torch", stacked(*sample), stacked(*other))
    assert_same(translated, "torch", model, stacked(*other))
    return operations_of(translated)


def test_functions_of_floats():
    unary = [
        jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.cbrt, jnp.square,
        jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.tanh,
        jnp.arcsinh, jnp.arctanh, lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.logistic, jnp.reciprocal,
        special.logit,
    ]  # fmt: skip
    cases = {f"f{i}": lambda x, f=f: f(0.5 + jnp.tanh(x) / 4) for i, f in enumerate(unary)}
    cases |= {
        "digamma": lambda x: lax.digamma(2 + x * x),
        "acosh": lambda x: jnp.arccosh(2 + x * x),
        "atan2": lambda x: jnp.arctan2(x, x[:, ::-1]),
        "powers": lambda x: (x**0, x**1, x**2, x**3, (3 + jnp.sin(x)) ** -2, 2.0**x, (1 + x * x) ** 0.3),
        "negative root": lambda x: jnp.cbrt(x - 5),
        "remainders": lambda x: (x % 0.7, x % -0.7, lax.rem(3 * x, 2 + jnp.sin(x)), x // 0.7),
        "finite": lambda x: (jnp.isfinite(jnp.log(x)), jnp.isnan(jnp.sign(jnp.log(lax.stop_gradient(x))))),
        "activations": lambda x: (
            jax.nn.gelu(x, False),
            jax.nn.silu(x),
            jax.nn.mish(x),
            jax.nn.log_sigmoid(x),
        ),
        "size": lambda x: x / len(x.shape) / x.shape[0] + jnp.sqrt(x.size),
    }
    check(cases, (floats(3, 4),), (floats(6, 4),))


def test_gradients_at_ties_are_those_of_jax():
    cases = {
        "abs": jnp.abs,
        "relu": jax.nn.relu,
        "relu6": lambda x: jax.nn.relu6(3 * x),
        "leaky relu": jax.nn.leaky_relu,
        "elu": functools.partial(jax.nn.elu, alpha=0.3),
        "softplus": jax.nn.softplus,
        "hard": lambda x: (jax.nn.hard_tanh(x), jax.nn.hard_silu(2 * x), jax.nn.soft_sign(x)),
        "maximum": lambda x: (jnp.maximum(x, 0), jnp.minimum(x, x[:, ::-1])),
        "clip": lambda x: jnp.clip(x, -1, 1),
        "clamp": lambda x: (lax.clamp(-1.0, x, 1.0), lax.clamp(x[::-1], x, x[:, ::-1])),
        "reduce": lambda x: (x.max(1), x.min(0), x.prod(1)),
        "running": lambda x: (lax.cummax(x, 1), lax.cummin(x, 1, reverse=True), jnp.cumprod(x, 0)),
        "sort": lambda x: (jnp.sort(x), jnp.argsort(x, 0, descending=True), lax.top_k(x, 3)),
        "two keys": lambda x: lax.sort((x > 0, jnp.abs(x), x), num_keys=2),
        "arg": lambda x: (x.argmax(1), x.argmin(0), (x > 0).argmax(1)),
        "rounding": lambda x: (
            jnp.round(x),
            lax.round(x),
            jnp.floor(x),
            jnp.ceil(x),
            jnp.sign(x),
            jnp.trunc(x),
        ),
        "scatter": lambda x: (x.at[:, jnp.array([0, 0, 1])].max(x[:, 2:5]), x.at[:, 1].min(x[:, 0])),
        "stopped": lambda x: x * lax.stop_gradient(x),
        "pow": lambda x: (jnp.abs(x) ** (2 + x * x), x**2.0),
    }
    operations = check(cases, (ties(4, 6),), (ties(40, 6),))
    assert {"relu", "softplus"} <= set(operations)
    assert "custom_gradient" not in operations


def test_integers_and_booleans():
    cases = {
        "division": lambda i: (i // 4, i % 4, i // -4, lax.div(i, i[:, ::-1]), lax.rem(i, i[:, ::-1])),
        "bits": lambda i: (i & 5, i | 5, i ^ 5, ~i, i << 2, i >> 1, lax.shift_right_logical(i, 3)),
        "shifts": lambda i: (i << 4 * i[::-1], i >> 4 * i[::-1], lax.shift_right_logical(i, 4 * i[::-1])),
        "wrapping": lambda i: (i * 2**30, i.astype("int8") * 50),
        "arithmetic": lambda i: (-i, abs(i), jnp.sign(i), i**3, jnp.clip(i, -2, 2), i.T @ i),
        "casts": lambda i: (
            (i * 0.7).astype("i"),
            (i * 1e9).astype("i"),
            (i / i).astype("i"),
            i.astype(bool),
        ),
        "logic": lambda i: (
            (i > 0).any(1),
            (i > -8).all(0),
            (i > 0) < (i > 3),
            jnp.logical_xor.reduce(i > 0, 1),
        ),
        "running": lambda i: (i.cumsum(0), lax.cummax(i, 0), lax.cummin(i, 1)),
        "select": lambda i: lax.select_n(i % 3, i, -i, 2 * i),
        "pool": lambda i: lax.reduce_window(i, np.int32(-(2**31)), lax.max, (1, 2), (1, 1), "SAME"),
        "one hot": lambda i: jax.nn.one_hot(i, 5),
    }
    check(cases, (integers(3, 5),), (integers(30, 5),))


def test_shapes_and_reductions():
    cases = {
        "reshape": lambda x: (x.reshape(-1, 2), lax.reshape(x, (x.size,), (2, 0, 1)), x[:, None].squeeze(1)),
        "join": lambda x: (jnp.concatenate([x, 2 * x], 1), jnp.stack([x, -x], 2), jnp.tile(x, (2, 1, 3))),
        "cut": lambda x: (
            jnp.split(x, [1], 2),
            jnp.unstack(x, axis=2),
            x[:, -1],
            x[:, ::2, 1:],
            x[::-1, :, ::-2],
        ),
        "repeat": lambda x: (
            jnp.broadcast_to(x[..., :1], (2, *x.shape)),
            jnp.repeat(x, 2, axis=2),
            jnp.roll(x, 1, 2),
        ),
        "pad": lambda x: (jnp.pad(x, 1, constant_values=2), jnp.pad(x[0, 0], (2, 1), "reflect")),
        "lax pad": lambda x: (
            lax.pad(x, x.sum(), [(1, 0, 0), (0, 2, 1), (-1, 1, 2)]),
            lax.pad(x, 3.0, [(0, 0, 0), (0, 0, 2), (2, -5, 0)]),
        ),
        "made": lambda x: (jnp.arange(x.shape[1]), jnp.tril(x), jnp.ones_like(x), jnp.eye(x.shape[0])),
        "reduce": lambda x: (x.sum(), x.mean((0, 2)), x.var(-1), x.sum(()), special.logsumexp(x, 1)),
        "mapped": jax.vmap(lambda row: row - lax.pmean(row, "rows"), axis_name="rows"),
        "softmax": lambda x: (jax.nn.softmax(x, 1), jax.nn.log_softmax(x)),
        "running": lambda x: (x.cumsum(1), lax.cumsum(x, 0, reverse=True), lax.cumlogsumexp(x, 2)),
        "products": lambda x: (
            jnp.einsum("btd,bsd->bts", x, x),
            jnp.einsum("btd,bte->ed", x, x),
            jnp.einsum("de,btd->etb", floats(4, 3), x),
            jnp.outer(x[0, 0], x[0, 0]),
            x[0, 0] @ x[0, 0],
        ),
        "calls": lambda x: jax.checkpoint(jax.jit(jnp.sin))(lax.optimization_barrier(jax.device_put(x))),
        "constant branch": lambda x: lax.cond(True, jnp.sin, jnp.cos, x),
        "inner gradient": jax.grad(lambda x: jnp.tanh(x[:, 0] * x[:, -1]).sum()),
    }
    check(cases, (floats(2, 3, 4),), (floats(5, 8, 4),))


def test_indices_out_of_range_are_clamped_filled_or_dropped():
    def rows(i):
        return jnp.arange(i.shape[0])[:, None]

    cases = {
        "index": lambda x, i: (x[i], x[:, i[0]], x[rows(i), i], x[i, :, i[::-1]], x[0, i, 1:]),
        "modes": lambda x, i: (x.at[i].get(mode="clip"), x.at[:, i].get(mode="fill", fill_value=7)),
        "take": lambda x, i: (
            jnp.take(x, i, axis=1),
            jnp.take(i, i),
            jnp.take_along_axis(x, i[..., None], 1),
        ),
        "slice": lambda x, i: (
            lax.dynamic_slice(x, (0, i[0, 0], i[0, 1]), (1, 2, 3)),
            x[0, i[0, 2]],
            x[:, i[0, 2]],
        ),
        "known start": lambda x, i: (
            lax.dynamic_slice_in_dim(x, 4, 2, 1),
            lax.dynamic_slice_in_dim(x, 3, 1, 0),
        ),
        "mapped slice": lambda x, i: jax.vmap(lambda a, j: lax.dynamic_slice(a, (j[0], j[1]), (2, 2)))(x, i),
        "update": lambda x, i: lax.dynamic_update_slice(x, 2 * x[:1, :2, :3], (i[0, 0], i[0, 1], 5)),
        "mapped update": lambda x, i: jax.vmap(lambda a, j: lax.dynamic_update_slice(a, -a[:2], (j[0], 0)))(
            x, i
        ),
        "add": lambda x, i: (x.at[rows(i), i].add(x[:, :3]), x.at[i[:, 0]].add(x, mode="clip")),
        "set": lambda x, i: (x.at[:, i[0]].set(2 * x[:, :3]), x.at[:, 1:3, 0].set(1.0), x.at[9].set(0.0)),
        "others": lambda x, i: (x.at[:, i[0]].subtract(x[:, :3]), x.at[:, 2].multiply(x[:, 0])),
        "segments": lambda x, i: jax.ops.segment_sum(x, i[:, 0], 4),
    }
    # The sample's indices are all in range, so only the rules can get the others right.
    check(cases, (floats(3, 5, 4), integers(3, 3) % 2), (floats(8, 5, 4), integers(8, 3)))


def test_convolutions_and_pooling():
    def conv(shape, strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
        kernel = ties(*shape)
        return lambda x: lax.conv_general_dilated(
            x, kernel, strides, padding, dimension_numbers=layout, **options
        )

    def pool(start, combine, window, strides, padding, **options):
        return lambda x: lax.reduce_window(x, start, combine, window, strides, padding, **options)

    cases = {
        "strided": conv((3, 3, 4, 2), (2, 2)),
        "dilated groups": conv((2, 3, 2, 6), rhs_dilation=(2, 1), feature_group_count=2),
        "cropped": conv((1, 2, 4, 2), padding=[(1, 0), (-1, 2)]),
        "other layout": conv((2, 6, 1, 2), layout=("NHCW", "OIHW", "CNWH")),
        "transposed": lambda x: lax.conv_transpose(x, ties(3, 2, 4, 3), (2, 3), "SAME"),
        "transposed groups": conv(
            (2, 2, 2, 4), padding=[(3, 0), (0, 1)], lhs_dilation=(2, 2), feature_group_count=2
        ),
        "spread and strided": conv((2, 2, 4, 1), (1, 2), [(1, 1), (1, 1)], lhs_dilation=(1, 3)),
        "batch groups": lambda x: conv((2, 2, 4, 4), batch_group_count=2)(jnp.concatenate([x, 2 * x])),
        "one axis": lambda x: conv((3, 4, 2), (1,), layout=("NWC", "WIO", "NWC"))(x[:, 0]),
        "max": pool(-np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"),
        "min": pool(np.inf, lax.min, (1, 1, 2, 3), (1, 1, 1, 1), "VALID"),
        "every axis": pool(-np.inf, lax.max, (2, 2, 2, 2), (1, 1, 1, 1), "SAME"),
        "sum": pool(0.0, lax.add, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"),
        "dilated sum": pool(0.0, lax.add, (1, 1, 2, 1), (1, 1, 1, 1), "VALID", window_dilation=(1, 1, 2, 1)),
    }
    operations = check(cases, (ties(2, 6, 6, 4),), (ties(4, 9, 6, 4),))
    assert {"conv", "conv_transpose", "max_pool", "avg_pool"} <= set(operations)


def test_loops_are_not_unrolled():
    def step(carry, row):
        total, unchanged, unused = carry
        return (jnp.tanh(total * unchanged + row), unchanged, unused + 1), (total, row)

    def nested(total, row):
        return lax.scan(lambda inner, each: (jnp.sin(inner + each * total), None), total, row)[0], total

    cases = {
        "scan": lambda x: lax.scan(step, (x[0], x[-1], 0), x),
        "reverse": lambda x: lax.scan(step, (x[0], x[-1], 0), x, reverse=True, unroll=2)[1],
        "nested": lambda x: lax.scan(nested, 0.5, x),
        "fori": lambda x: lax.fori_loop(1, 30, lambda i, y: jnp.sin(y) + x[:, i % 3, None], x),
        "fori to a size": lambda x: lax.fori_loop(0, x.shape[0], lambda i, y: jnp.cos(y + x[i]), x[0]),
        "no steps": lambda x: lax.scan(lambda total, row: (total + row, row), x[0], x[:0]),
        "map": lambda x: lax.map(jnp.cumsum, x),
    }
    operations = check(cases, (floats(4, 3),), (floats(9, 3),))
    assert (operations.count("scan"), operations.count("tanh")) == (7, 2)


def test_custom_derivatives_carry_over():
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def clip_gradient(limit, x, count):
        return 2 * x, count + 1

    clip_gradient.defvjp(
        lambda limit, x, count: ((2 * x, count + 1), x),
        lambda limit, x, grads: (jnp.clip(grads[0] * x, -limit, limit), None),
    )

    @jax.custom_jvp
    def rounded(x, scale):
        return jnp.round(x) * scale

    rounded.defjvps(lambda t, _, x, scale: t * scale, lambda t, _, x, scale: t * x)

    # It has the name and the values of JAX's, and another gradient only where no sample has an element.
    @jax.custom_jvp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvps(lambda t, _, x: lax.select(x >= 0, t, jnp.zeros_like(t)))

    cases = {
        "vjp": lambda x: clip_gradient(0.3, x, (x > 0).sum()),
        "jvp": lambda x: (rounded(x, x[::-1]), rounded(x, 3.0)),
        "look-alike": relu,
        "mapped": jax.vmap(lambda row: rounded(row, row.sum())),
        "in a loop": lambda x: lax.scan(
            lambda total, row: (clip_gradient(0.5, total + row, 0)[0], total), x[0], x
        ),
        "logaddexp": lambda x: jnp.logaddexp(x, x[:, ::-1]),
    }
    operations = check(cases, (floats(3, 4),), (ties(12, 4),))
    assert "relu" not in operations


def test_jaxs_caches_never_take_a_free_size_for_the_samples(monkeypatch):
    """They compare keys whose hashes partly agree. That is rare, so here all of one kind agree."""
    monkeypatch.setattr("jax._src.interpreters.batching.AxisData.__hash__", lambda _: 0)
    scaled = jax.jit(lambda row: row * row.sum())
    jax.vmap(scaled)(floats(3, 4))
    check({"mapped": jax.vmap(scaled)}, (floats(3, 4),), (floats(12, 4),))
