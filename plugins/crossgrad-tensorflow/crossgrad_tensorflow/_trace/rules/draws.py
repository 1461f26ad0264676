"""Random operations. The host makes the numbers, so a seed only decides which draws are the same."""

import math

import numpy as np

from crossgrad.graph import Value, lower, op

from ..._handle.saved_draws import STATEFUL_DRAWS
from .. import folding
from ..call import Call, rule
from ..context import Context, Draw, Seed
from ..fixed_draws import FIXED_NORMAL, FIXED_UNIFORM, STATELESS_DRAWS, TRUNCATION
from ..items import Item, Known, Missing, Untranslatable

# Integers are made from float32 draws, which have too few digits to choose evenly among more than this.
_MAX_CHOICES = 2**16


def _twin_seed(context: Context, draw: Draw) -> Seed | None:
    """Return the seed of an earlier draw like this one, from another generator in the same state.

    The model has run once before it is traced, so such generators also advance at the same rate.
    """
    for seed, (first, _) in context.drawn.items():
        is_alike = (first.distribution, first.dtype) == (draw.distribution, draw.dtype)
        if (
            seed
            and draw.seed
            and seed.key == draw.seed.key
            and is_alike
            and context.tracer.equal(math.prod(first.shape), math.prod(draw.shape))
        ):
            return seed
    return None


def sample(context: Context, draw: Draw) -> Value:
    """Add a draw, or return the earlier one that has its seed."""
    if draw.seed is not None:
        context.requests.append(draw)
    seed = draw.seed if draw.seed in context.drawn else _twin_seed(context, draw)
    if seed is not None:
        first, result = context.drawn[seed]
        same_count = context.tracer.equal(math.prod(first.shape), math.prod(draw.shape))
        if (first.distribution, first.dtype) != (draw.distribution, draw.dtype) or not same_count:
            raise Untranslatable("it uses one seed for draws of different kinds or sizes. Give each its own")
        context.tracer.drawn_elsewhere += math.prod(draw.shape)
        return lower.reshape(result, draw.shape)
    if draw.distribution == "normal":
        result = op.normal(shape=draw.shape, dtype=draw.dtype, fixed=FIXED_NORMAL)
    else:
        result = op.uniform(shape=draw.shape, dtype=draw.dtype, fixed=FIXED_UNIFORM)
    if draw.seed is not None:
        context.drawn[draw.seed] = draw, result
    return result


def _translate(call: Call, kind: str, seed: Seed | None) -> Value:
    shape = tuple(call.lengths(0))
    if kind in ("uniform", "normal"):
        return sample(call.context, Draw(kind, shape, call.dtype, seed))
    wide = np.dtype(np.float64 if call.dtype == np.float64 else np.float32)
    fractions = sample(call.context, Draw(kind, shape, wide, seed))
    if kind == "truncated":
        mass = math.erf(TRUNCATION / math.sqrt(2))
        return lower.cast(op.erfinv(fractions * (2 * mass) - mass) * math.sqrt(2), call.dtype)
    low, count = call.length(-2), call.length(-1) - call.length(-2)
    if not call.tracer.at_most(count, _MAX_CHOICES):
        raise Untranslatable(f"it draws integers from a range of more than {_MAX_CHOICES}")
    return op.minimum(op.cast(fractions * count, dtype=call.dtype), count - 1) + low


@rule(*STATEFUL_DRAWS, has_effect=True)
def _without_seed(call: Call) -> Value:
    seeds = call.attr("seed"), call.attr("seed2")
    for other in call.operation.graph.get_operations() if any(seeds) else ():
        is_alike = other.type == call.type and other is not call.operation
        if is_alike and (other.get_attr("seed"), other.get_attr("seed2")) == seeds:
            raise Untranslatable(
                "it gives two of tf.random's draws the same `seed`, which makes them alike in a graph and "
                "not in eager code. Give each its own, or none"
            )
    return _translate(call, STATEFUL_DRAWS[call.type], seed=None)


@rule(*STATELESS_DRAWS, has_effect=True)
def _with_seed(call: Call) -> Item:
    context, parts = call.context, call.items[1:3]
    if all(map(context.is_knowable, call.items)):
        # A constant seed gives the same numbers in each call, which only TensorFlow can make.
        inputs = [folding.fixed(context.known(item), call.tracer) for item in call.items]
        return folding.fold(call.operation, inputs)[0]
    key, counter = parts
    if not (isinstance(key, Known) and isinstance(counter, Known)):
        raise Untranslatable("" if isinstance(key, Missing) else "it computes a seed from a tensor's values")
    seed = Seed(key.generators | counter.generators, key.array.tobytes() + counter.array.tobytes())
    if not seed.generators:
        raise Untranslatable("it draws with a constant seed, in a shape or range that depends on values")
    return _translate(call, STATELESS_DRAWS[call.type], seed)


@rule("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg", "StatelessRandomGetAlg", folds=False)
def _key_and_counter(call: Call) -> list[Known]:
    if not all(isinstance(item, Known) or call.context.is_knowable(item) for item in call.items):
        is_reported = isinstance(call.items[0], Missing)
        raise Untranslatable("" if is_reported else "it computes a seed from a tensor's values")
    seeds = [item if isinstance(item, Known) else call.context.known(item) for item in call.items]
    return folding.fold(call.operation, [folding.fixed(seed, call.tracer) for seed in seeds])
