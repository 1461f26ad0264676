"""Checks of conversion."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from .. import ConversionError, convert
from .._kernel.convert import admit, export, framework_of
from .._kernel.devices import parse_device
from .._kernel.discovery import get_framework
from .._kernel.loading import hooks_of
from ..plugin import NDArray, aligned_empty, device_of, numpy_dtype, to_numpy, type_name
from ._base import Kit, expect, expect_close, expecting, expecting_no_error, sample


def _read_only(array: NDArray) -> NDArray:
    array.flags.writeable = False
    return array


def _at_offset(offset: int, boundary: int = 64) -> NDArray:
    buffer = aligned_empty((offset + 96,), np.dtype(np.uint8), boundary)
    array = buffer[offset:].view(np.float32).reshape(6, 4)
    array[...] = sample(6, 4)
    return array


# Each is 4 wide, so that it also fits the dense layer.
LAYOUTS: dict[str, Callable[[], NDArray]] = {
    "aligned": lambda: _at_offset(0),
    "unaligned": lambda: _at_offset(4),
    "odd address": lambda: _at_offset(1),
    "reversed": lambda: sample(6, 4)[::-1],
    "reversed single row": lambda: sample(1, 4)[::-1],
    "strided": lambda: sample(6, 8)[:, ::2],
    "transposed": lambda: sample(4, 6).T,
    "fortran": lambda: np.asfortranarray(sample(6, 4)),
    "broadcast": lambda: np.broadcast_to(sample(4), (6, 4)),
    "read-only": lambda: _read_only(_at_offset(0)),
    "big-endian": lambda: sample(6, 4).astype(">f4"),
}
SHAPES: dict[str, Callable[[], NDArray]] = {
    "permuted": lambda: sample(2, 3, 4).transpose(1, 2, 0),
    "0-d": lambda: np.array(1.5, np.float32),
    "empty": lambda: np.zeros((0, 3), np.float32),
}
DTYPES = (
    "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64",
)  # fmt: skip


class ArrayConformance(Kit):
    """The checks of conversion, which are all that a plugin without models needs."""

    def unconvertible_arrays(self) -> list[Any]:
        """Return one of each kind of the framework's arrays that is sparse or ragged, or holds strings."""
        self._not_supplied("unconvertible_arrays(self)", "unconvertible_arrays")

    def _expect_round_trip(self, array: NDArray, copy: bool | None) -> None:
        converted = convert(array, self.framework, copy=copy)
        framework = get_framework(self.framework)
        if (device := parse_device(self.device)) != "cpu":
            (converted,) = admit([array], framework, device, private=bool(copy), for_model=False)
            expect(device_of(export([converted])[0]) == device, "convert_inputs must put arrays on `device`")
        if "convert_inputs" in hooks_of(framework).implemented and framework.plugin.array_types:
            owner = framework.plugin.backend() if framework.plugin.backend else self.framework
            expect(framework_of(converted).name == owner, "convert_inputs must return its own arrays")
        advice = "convert_inputs and convert_outputs must keep the shape, the dtype and every value"
        for result in (converted, convert(converted, self.framework, copy=copy), convert(converted, "numpy")):
            back = to_numpy(result)
            expect(back.dtype.name == array.dtype.name, f"{advice}; {array.dtype} came back as {back.dtype}")
            expect(back.shape == array.shape and np.array_equal(back, array), f"{advice}:\n{array}\n{back}")

    @pytest.mark.parametrize("copy", [None, True])
    @pytest.mark.parametrize("layout", [*LAYOUTS, *SHAPES])
    def test_any_layout_converts(self, layout: str, copy: bool | None) -> None:
        self._expect_round_trip((LAYOUTS | SHAPES)[layout](), copy)

    @pytest.mark.parametrize("name", DTYPES)
    def test_a_dtype_is_kept_or_refused_by_name(self, name: str) -> None:
        # Thirds and 2**40 + 1 do not survive narrowing.
        values = {"int64": [2**40 + 1, -1, 0], "complex64": [1 + 2j, -3j, 0]}.get(name, [1 / 3, 100, 0])
        array = np.array(values).astype(numpy_dtype(name))
        if name not in self.lacks_dtypes:
            self._expect_round_trip(array, None)
            self._expect_round_trip(array[::-1], None)
            return
        advice = f"convert_inputs must raise ConversionError for {name}, which is in `lacks_dtypes`"
        with expecting(ConversionError, advice) as caught:
            convert({"key": array}, self.framework)
        message = str(caught[0]).lower()
        expect(
            name in message and self.framework in message and "['key']" in message,
            f"convert_inputs must name the missing dtype and the framework; got: {caught[0]}",
        )

    def test_copy_true_never_shares(self) -> None:
        array = _at_offset(0)
        converted = convert(array, self.framework, copy=True)
        array[...] = 0
        advice = "copy=True shared memory. If the Plugin says borrows=False, convert_inputs must copy"
        expect_close(converted, sample(6, 4), advice)
        convert(converted, "numpy", copy=True)[...] = 0
        expect_close(converted, sample(6, 4), advice)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_copy_false_shares_or_raises(self, layout: str) -> None:
        array = LAYOUTS[layout]()
        try:
            converted = convert(array, self.framework, copy=False)
        except ConversionError as error:
            expect("copy" in str(error), f"the error must say how to allow a copy; got: {error}")
            return
        expect(np.shares_memory(to_numpy(converted), array), "convert_inputs or convert_outputs made a copy")
        expect_close(converted, array, "convert_inputs misreads this layout. Check `strided`")

    def test_the_declared_alignment_is_enough(self) -> None:
        framework = get_framework(self.framework)
        hooks_of(framework)  # a plugin with a `backend` learns its alignment as it loads
        alignment = framework.plugin.alignment
        advice = f"convert_inputs fails on a buffer that starts on {alignment} bytes. Raise `alignment`"
        with expecting_no_error(advice):
            converted = convert(_at_offset(alignment, boundary=2 * alignment), self.framework)
        expect_close(converted, sample(6, 4), advice)

    def test_an_immutable_array_cannot_be_written_through_a_view(self) -> None:
        converted = convert(sample(6, 4), self.framework, copy=True)
        if get_framework(self.framework).plugin.mutable:
            pytest.skip(f"the arrays of {self.framework} are mutable")
        view = convert(converted, "numpy")
        if view.flags.writeable:
            view[...] = 0
        expect_close(converted, sample(6, 4), "convert_outputs must flag views of immutable arrays read-only")

    def test_a_view_outlives_its_array(self) -> None:
        views = [convert(convert(sample(6, 4, seed=n), self.framework, copy=True), "numpy") for n in range(4)]
        advice = "convert_outputs must keep the array's memory alive, and never reuse a buffer"
        for n, view in enumerate(views):
            expect_close(view, sample(6, 4, seed=n), advice)

    def test_a_models_integers_are_narrowed_only_if_they_fit(self) -> None:
        wide = np.array([2**40 + 1, 3])
        try:
            (converted,) = admit([wide], get_framework(self.framework), None, private=True, for_model=True)
        except ConversionError:
            expect("int64" in self.lacks_dtypes, "convert_inputs refuses int64. Add it to `lacks_dtypes`")
        else:
            advice = "convert_inputs must raise ConversionError for integers that do not fit"
            expect(to_numpy(converted).tolist() == wide.tolist(), advice)

    def test_special_values_survive(self) -> None:
        array = np.array([np.nan, np.inf, -np.inf, -0.0], np.float32)
        back = to_numpy(convert(array, self.framework))
        advice = "convert_inputs and convert_outputs must keep NaN, infinities and the sign of zero"
        expect(np.array_equal(back, array, equal_nan=True) and np.signbit(back[-1]), f"{advice}; got {back}")

    def test_arrays_that_are_not_dense_are_refused(self) -> None:
        for array in self.unconvertible_arrays():
            advice = "convert_outputs must raise ConversionError for sparse and ragged arrays and strings"
            with expecting(ConversionError, f"{advice}, and `array_types` must cover a {type_name(array)}"):
                convert(array, "numpy")

    def test_nesting_survives(self) -> None:
        tree: Any = OrderedDict(b=[sample(2), (sample(3), "text")], a=None)
        result = convert(tree, self.framework)
        expect(type(result) is OrderedDict and list(result) == ["b", "a"], "types and order must be kept")
        expect(result["b"][1][1] == "text" and result["a"] is None, "other values must pass through")
        expect_close(result["b"][1][0], sample(3), "convert_inputs must keep the arrays in order")

    @pytest.mark.parametrize(
        "bad", [np.array(["a"]), np.array([[1], [2, 3]], object)], ids=["text", "ragged"]
    )
    def test_what_is_not_numeric_is_refused_by_position(self, bad: NDArray) -> None:
        with pytest.raises(ConversionError, match=r"\['x'\]\[1\]"):
            convert({"x": [sample(2), bad]}, self.framework)
