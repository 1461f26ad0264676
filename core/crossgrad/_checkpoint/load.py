"""Loads a source into a model: all of it that fits, or nothing."""

from __future__ import annotations

import functools
import io
import warnings
from typing import Any

from .._kernel.errors import ArgumentTypeError, CheckpointError, CrossgradWarning, StateError, with_context
from .._training.former_names import warn_of_unstored
from .._training.layer import WrappedLayer, adapt, function_state_of
from .._training.layer_set import LayerSet
from .._training.optimizers import Optimizer
from .._training.weight_records import WeightRecord
from .casting import holds_every_value, read_as
from .container import looks_like_safetensors
from .manifest import CURRENT_NAMING, CUSTOM, NAMING, custom_name
from .match import Pair, bulleted, match, misfit, names
from .reader import FileSource, Source
from .resume import Resume
from .save import Contents, contents_of
from .threads import both
from .undo import Readers, Undo, assign
from .upgrade import Upgrade
from .writer import pack


def load(layers: LayerSet, source: Source, optimizer: Optimizer | None, strict: bool, what: str) -> None:
    """`what` names the source in the warning."""
    custom_parts = {layer: _custom_part(prefix, layer, source) for prefix, layer in layers}
    claimed = {name for part in custom_parts.values() for name in part}
    custom = layers.where(lambda layer: custom_parts[layer])
    plain = layers.where(lambda layer: not custom_parts[layer])
    plain.require_built("load weights")
    upgrade = Upgrade(layers, source)
    contents = upgrade.rename(contents_of(plain), plain)
    pairs, problems = match(source, contents, claimed)
    pairs, unlisted = upgrade.split(pairs)

    with Undo() as undo:
        before = _prepare(contents, pairs, source, problems if strict else [], undo)
        # Users' functions come first: they may change which weights there are.
        for prefix, layer in custom:
            _deserialize(prefix, layer, source, undo)
        resume = None
        if optimizer is not None:
            loaded = _loaded_weights(layers, custom, contents, pairs, upgrade)
            resume = Resume(layers, optimizer, source, loaded, upgrade)
            problems += resume.problems
        if problems and strict:
            raise misfit(problems, some_fit=bool(pairs or claimed))

        _write(contents, pairs, source, before, undo)
        upgrade.write_unlisted(unlisted, undo)
        if resume is not None:
            resume.apply(undo)
        source.check_unchanged()
        if problems:  # inside the block, since a filter may turn it into an error
            message = f"Loaded only part of {what}. Left out:{bulleted(problems)}"
            warnings.warn(message, CrossgradWarning, stacklevel=5)
        warn_of_unstored(what, upgrade.unstored, stacklevel=5)
        if rounded := _rounded(source, pairs):
            message = f"Rounded weights of {what} to the model's narrower dtype: {names(rounded)}"
            warnings.warn(message, CrossgradWarning, stacklevel=5)
    layers.clear_grads()


def _rounded(source: Source, pairs: dict[str, Pair]) -> list[str]:
    return [
        name
        for name, pair in pairs.items()
        if not holds_every_value(pair.type.dtype, source.types[pair.stored].dtype)
    ]


def _prepare(
    contents: Contents, pairs: dict[str, Pair], source: Source, fatal: list[str], undo: Undo
) -> dict[WrappedLayer, Readers]:
    """Verify the source, and meanwhile keep the values that it will replace."""
    if fatal:
        source.verify()  # damage is the better explanation, if there is any
        raise misfit(fatal, some_fit=bool(pairs or source.under(CUSTOM)))

    def keep() -> dict[WrappedLayer, Readers]:
        before: dict[WrappedLayer, dict[str, Any]] = {}
        for name in pairs:
            entry = contents.entries[name]
            before.setdefault(entry.layer, {}).update(undo.keep({entry.name: entry.array}))
            contents.entries[name] = entry._replace(array=None)  # so that it is freed once it is replaced
        return dict(before)

    return both(source.verify, keep, source.size)[1]


def _write(
    contents: Contents,
    pairs: dict[str, Pair],
    source: Source,
    before: dict[WrappedLayer, Readers],
    undo: Undo,
) -> None:
    by_layer: dict[WrappedLayer, dict[str, Any]] = {layer: {} for layer in before}
    for name, pair in pairs.items():
        entry = contents.entries[name]
        by_layer[entry.layer][entry.name] = functools.partial(read_as, source, pair.stored, pair.type)
    for layer, readers in by_layer.items():
        undo.add(assign, layer, before[layer])
        assign(layer, readers)


def _loaded_weights(
    layers: LayerSet, custom: LayerSet, contents: Contents, pairs: dict[str, Pair], upgrade: Upgrade
) -> dict[WeightRecord, str]:
    """Return the name under which the file keeps each loaded weight's optimizer state."""
    stored_names = {}
    for name, pair in pairs.items():
        entry = contents.entries[name]
        if entry.name in entry.layer.records:
            stored_names[entry.record] = pair.stored
    # A weight that a custom layer holds goes by its first name in the whole model.
    held = {record for _, layer in custom for record in layer.records.values()}
    for entry in layers.index().params.values():
        if entry.record in held and (stored := upgrade.stored_name(entry)) is not None:
            stored_names[entry.record] = stored
    return stored_names


def _custom_part(prefix: str, layer: WrappedLayer, source: Source) -> list[str]:
    """Return the tensors that reach the layer as one block of bytes, if any do."""
    if custom_name(prefix) in source.types:
        return [custom_name(prefix)]
    if layer.options.deserialize is not None and layer.options.serialize is None:
        return source.variables_under(prefix)
    return []


def _custom_data(prefix: str, layer: WrappedLayer, source: Source) -> bytes:
    stored = _custom_part(prefix, layer, source)
    if stored == [custom_name(prefix)]:
        return source.read(stored[0]).tobytes()
    # With `deserialize` alone, the function gets what `default_serialize` would have given.
    all_aliases = source.manifest["aliases"] if source.manifest else {}
    aliases = {
        alias.removeprefix(prefix): first.removeprefix(prefix)
        for alias, first in all_aliases.items()
        if alias.startswith(prefix) and first.startswith(prefix)
    }
    arrays = {name.removeprefix(prefix): source.read(name) for name in stored}
    is_from_first_release = source.manifest is not None and NAMING not in source.manifest
    return pack(
        arrays,
        {"layers": [], "aliases": aliases} | ({} if is_from_first_release else {NAMING: CURRENT_NAMING}),
    )


def _deserialize(prefix: str, layer: WrappedLayer, source: Source, undo: Undo) -> None:
    data, function = _custom_data(prefix, layer, source), layer.options.deserialize
    if function is None:
        _load_inner_checkpoint(prefix, layer, data, undo)
        return

    label = f"the `deserialize` function of {layer.label(prefix)}"
    layer.track_weights()
    old_native, old_records = layer.handle.native, layer.records
    # A plugin may warn of what it cannot save, but that part is for the user's function to load.
    with warnings.catch_warnings(action="ignore", category=CrossgradWarning):
        undo.add(assign, layer, undo.keep(layer.hooks.serialize(layer.handle)))
    undo.add(layer.save_point())
    layer.mark_changed(old_records)
    layer.forget_steppers()
    try:
        native = function(old_native, data, layer.device)
    except Exception as error:
        raise with_context(error, f"{label} failed") from error
    if native is None:
        raise ArgumentTypeError(f"{label} returned None. It must return the native model.")
    if native is not old_native:
        _replace_native(layer, native, label)
    layer.track_weights()
    if native is not old_native or layer.records != old_records:
        layer.forget_native_optimizer()  # it holds the old weights
    layer.mark_changed(layer.records)


def _load_inner_checkpoint(prefix: str, layer: WrappedLayer, data: bytes, undo: Undo) -> None:
    """Without a `deserialize` function, the bytes still load if `default_serialize` made them."""
    if not looks_like_safetensors(data[:9]):
        raise CheckpointError(
            f"{layer.label(prefix)} was saved by its own `serialize` function. Wrap it with the "
            "matching `deserialize`."
        )
    LayerSet([(prefix, layer)]).require_built("load weights")
    source = FileSource(io.BytesIO(data))
    alone = LayerSet([("", layer)])
    upgrade = Upgrade(alone, source)
    contents = upgrade.rename(contents_of(alone), alone)
    pairs, problems = match(source, contents, claimed=())
    pairs, unlisted = upgrade.split(pairs)
    before = _prepare(contents, pairs, source, problems, undo)
    _write(contents, pairs, source, before, undo)
    upgrade.write_unlisted(unlisted, undo)
    warn_of_unstored(f"the part for {layer.label(prefix)}", upgrade.unstored, stacklevel=7)


def _replace_native(layer: WrappedLayer, native: Any, label: str) -> None:
    if layer.links and layer.variables().owners is not None:
        raise StateError(f"{label} returned a new model, but a host holds the old one. Load it in place.")
    try:
        state = function_state_of(layer.handle)
        _, handle = adapt(native, layer.handle.params, layer.options.compile, [layer.framework], state)
    except Exception as error:
        raise with_context(error, f"cannot use what {label} returned") from error
    layer.replace_handle(handle)
