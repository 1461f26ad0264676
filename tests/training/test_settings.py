import numpy as np
import pytest
from support.checkpoints import X, small, values
from support.networks import needing

import crossgrad as cg

RAGGED = [[0, 1], [1]]


@pytest.mark.parametrize("text", ["false", "", b"no", [False], np.ones(2)])
def test_a_flag_that_is_no_flag_is_refused(text):
    model = small(0)
    for call in (
        lambda: cg.resolve({"@optimizers": "Adam.v1", "averages": text}),
        lambda: cg.SGD(0.1, averages=text),
        lambda: model.begin_update(X, train=text),
        lambda: model.from_bytes(model.to_bytes(), strict=text),
    ):
        with pytest.raises(cg.ArgumentTypeError, match="must be True or False"):
            call()


@pytest.mark.parametrize(("flag", "expected"), [(1, True), (0, False), (None, False), (np.True_, True)])
def test_numbers_and_none_still_serve_as_flags(flag, expected):
    assert cg.Adam(averages=flag).keeps_averages is expected


@pytest.mark.parametrize("framework", [needing(name) for name in ("numpy", "torch", "jax")])
def test_an_array_of_several_numbers_is_no_setting(framework):
    several = cg.convert(np.ones(2, "f"), framework)
    for make in (cg.Adam, cg.Dropout, cg.GradScaler, lambda value: cg.SGD(0.1, weight_decay=value)):
        with pytest.raises(cg.ArgumentTypeError, match=r"one real number.*shape \(2,\)"):
            make(several)
    assert cg.Adam(several[0]).lr == 1.0


def test_an_integer_too_large_for_a_float_is_refused():
    with pytest.raises(cg.ArgumentError, match="finite"):
        cg.Adam(10**400)


@pytest.mark.parametrize(
    ("bad", "message"), [(RAGGED, "differ in length"), (["a", "b"], "must hold numbers")]
)
def test_lists_that_are_no_arrays_are_refused(bad, message):
    model = small(0)
    before = values(model)
    for call in (
        lambda: cg.cross_entropy(np.ones((2, 2)), bad),
        lambda: cg.mean_squared_error(np.ones((2, 2)), bad),
        lambda: model.set_params({"2.bias": [1.0, 2.0], "0.bias": bad}),
    ):
        with pytest.raises(cg.CrossgradError, match=message):
            call()
    assert values(model) == before
