"""`ArrayAPIPrimitives` on a namespace that takes neither `device=` nor `dtype=`."""

import numpy as np
import pytest

from crossgrad.ops import ArrayAPIPrimitives


class WithoutKeywords:
    def __init__(self, namespace):
        self.namespace = namespace

    def __getattr__(self, name):
        function = getattr(self.namespace, name)

        def strict(*args, **keywords):
            if refused := keywords.keys() & {"device", "dtype"}:
                raise TypeError(f"{name}() got an unexpected keyword argument {refused.pop()!r}")
            return function(*args, **keywords)

        return strict


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("constant", (np.float16([1, 2]), None), np.float16([1, 2])),
        ("full", ((2,), 0.1, np.dtype("float32"), "cpu"), np.float32([0.1, 0.1])),
        ("arange", (3, None), np.int64([0, 1, 2])),
        ("sum", (np.int8([[100, 20]]), (1,), False), np.int8([120])),
        ("prod", (np.uint8([[5, 3]]), (1,), True), np.uint8([[15]])),
        ("cumsum", (np.int16([1, 2, 3]), 0), np.int16([1, 3, 6])),
    ],
)
def test_primitives_need_no_device_or_dtype_keyword(method, arguments, expected):
    primitives = ArrayAPIPrimitives(np.empty(0))
    primitives.xp = WithoutKeywords(primitives.xp)
    np.testing.assert_array_equal(getattr(primitives, method)(*arguments), expected, strict=True)
