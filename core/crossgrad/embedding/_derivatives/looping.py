"""A mapped step as a loop over the examples, for a guest whose framework cannot vectorise it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..._kernel.arrays import NDArray
from ..._kernel.errors import ShapeError
from ..._training.derivative import Forward, Mapped, Reverse, Step, added_operands
from .hook import Results


def loop_over_examples(
    evaluate: Callable[[tuple[Step, ...], Sequence[NDArray]], Results],
    steps: tuple[Step, ...],
    arrays: Sequence[NDArray],
) -> Results:
    """Evaluate the steps without the last mapped one, once for each of its examples.

    Derivatives may follow that step. The gradient of what the examples share is then the sum of theirs.
    """
    index, last = [(index, step) for index, step in enumerate(steps) if isinstance(step, Mapped)][-1]
    later = steps[index + 1 :]
    count = len(arrays) - sum(map(added_operands, later))
    is_mapped = [position in last.sources for position in range(count)]
    summed: set[int] = set()
    for step in later:
        if isinstance(step, Reverse):
            is_mapped += [target not in summed for target in step.targets]
            summed = {i for i, source in enumerate(step.sources) if not is_mapped[source]}
        elif isinstance(step, Forward):
            is_mapped += [is_mapped[source] for source in step.sources]
            summed = {i for i, target in enumerate(step.targets) if target in summed}

    size = len(arrays[last.sources[0]])
    totals: dict[int, NDArray] = {}
    results: Results = []
    for example in range(size):
        operands = [x[example, ...] if flag else x for x, flag in zip(arrays, is_mapped, strict=True)]
        results = evaluate(steps[:index] + later, operands)
        for position, result in enumerate(results):
            if result is None:
                continue
            if position in summed:
                # A long sum in 16 bits would stop growing.
                wide = result.astype(np.float32 if result.itemsize < 4 else result.dtype)
                totals[position] = np.asarray(totals.get(position, 0) + wide)
            else:
                if position not in totals:
                    totals[position] = np.zeros((size, *result.shape), result.dtype)
                if totals[position].shape[1:] != result.shape:
                    raise _differing_shapes(totals[position].shape[1:], result.shape)
                totals[position][example] = result
    return [totals.get(position) for position in range(len(results))]


def _differing_shapes(first: tuple[int, ...], second: tuple[int, ...]) -> Exception:
    return ShapeError(
        f"under vmap, an embedded model gave shape {first} for one example and {second} for another. Pad its "
        "output to one shape, or loop over the examples yourself."
    )
