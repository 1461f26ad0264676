"""Pairs a model's weights and state with a file's tensors, and lists what does not fit."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .._kernel.errors import CheckpointError
from .casting import are_floats, holds_every_value
from .container import TensorType
from .manifest import CUSTOM, RESERVED
from .reader import Source, bytes_of
from .save import Contents
from .writer import tensor_type_of

_SHOWN = 20
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "_orig_mod.module.")  # of DataParallel and torch.compile
_SCALE_SUFFIXES = ("weight_scale", "_scale_inv")  # of the factors that a quantized file keeps


class Pair(NamedTuple):
    """The stored tensor for a variable, and the variable's own dtype and shape."""

    stored: str
    type: TensorType


def listing(items: Collection[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return separator.join([*list(items)[:_SHOWN], *more])


def names(found: Iterable[str]) -> str:
    return listing([repr(name) for name in found])


def misfit(problems: list[str], *, some_fit: bool) -> CheckpointError:
    if some_fit:
        advice = "If it is the right file, pass strict=False to load what matches."
    else:
        advice = "None of its tensors fits. If it is for one of the model's `layers`, load it into that."
    return CheckpointError(f"it does not fit this model:{bulleted(problems)}\n{advice}")


def bulleted(problems: list[str]) -> str:
    return "".join(f"\n- {problem}" for problem in problems)


def stored_names(source: Source, own: Collection[str]) -> dict[str, str]:
    """Return the name of the stored tensor for each name that a model may have for it."""
    stored = {name: name for name in source.types if not name.startswith(RESERVED)}
    if source.manifest is not None:
        aliases = source.manifest["aliases"]
        return {alias: first for alias, first in aliases.items() if first in stored} | stored
    # The saved model or this one may be inside a wrapper that adds to every name.
    readings = [stored]
    for prefix in _WRAPPER_PREFIXES:
        readings.append({name.removeprefix(prefix): name for name in stored})
        readings.append({prefix + name: name for name in stored})
    whole = [reading for reading in readings if len(reading) == len(stored)]
    return max(whole, key=lambda reading: sum(name in reading for name in own))


def _same(source: Source, first: str, second: str) -> bool:
    return source.types[first] == source.types[second] and (
        bytes_of(source.read(first)) == bytes_of(source.read(second))
    )


def _why_unfit(source: Source, stored: str, name: str, expected: TensorType) -> str | None:
    """Return what keeps a stored tensor from loading into a variable, if anything does."""
    found = source.types[stored]
    if found == expected:
        return None
    difference = f"{name!r} is {expected} in the model and {found} in the file"
    if found.shape != expected.shape or not found.storable:
        return difference
    if found.dtype.startswith("float8") and any(each.endswith(_SCALE_SUFFIXES) for each in source.types):
        return f"{name!r} is quantized in the file, and is wrong without its scale. Dequantize it first"
    if holds_every_value(expected.dtype, found.dtype):
        return None
    if not are_floats(expected.dtype, found.dtype):
        return difference
    if source.may_be_rounded and not expected.dtype.startswith("float8"):
        return None
    return f"{difference}, which would be rounded. Load it into a wider model, and cast that"


def match(source: Source, contents: Contents, claimed: Collection[str]) -> tuple[dict[str, Pair], list[str]]:
    """Return the pair for each entry that can be loaded, in the source's order, and the problems.

    `claimed` names the tensors that go to users' `deserialize` functions.
    """
    available = stored_names(source, [*contents.entries, *contents.aliases])
    all_names = {name: [name] for name in contents.entries}
    for alias, first in contents.aliases.items():
        all_names.get(first, []).append(alias)

    pairs, missing, unfit, used = {}, [], [], set(claimed)
    for name, entry in contents.entries.items():
        found = list(dict.fromkeys(available[each] for each in all_names[name] if each in available))
        used.update(found)
        if not found:
            if name not in source.optional:
                missing.append(name)
            continue
        expected = tensor_type_of(entry.array)
        if reason := _why_unfit(source, found[0], name, expected):
            unfit.append(reason)
        elif not all(_same(source, found[0], other) for other in found[1:]):
            unfit.append(f"{names(found)} are one tied weight in the model, and differ in the file")
        else:
            pairs[name] = Pair(found[0], expected)

    extra = [
        name
        for name in source.types
        if name not in used and (name.startswith(CUSTOM) or not name.startswith(RESERVED))
    ]
    if source.manifest is not None:
        known = contents.entries.keys() | contents.aliases.keys()
        extra += [
            a for a, first in available.items() if a != first and a not in known and first not in claimed
        ]
    problems = [listing(unfit, "\n- ")] if unfit else []
    if missing:
        problems.append(f"missing from the file: {names(missing)}")
    if extra:
        problems.append(f"not in the model: {names(extra)}")
    if source.unlisted:
        problems.append(f"added to the file after it was saved, with no checksum: {names(source.unlisted)}")
    positions = {name: position for position, name in enumerate(source.types)}
    return dict(sorted(pairs.items(), key=lambda item: positions[item[1].stored])), problems
