"""The conformance kit passes a right plugin, and catches each broken one with advice."""

import inspect
import sys

import numpy as np
import pytest
from support.processes import declare, run
from support.toy import faults
from support.toy.suite import ToySuite, install

import crossgrad as cg
from crossgrad.testing import Conformance


class TestTheRightPlugin(ToySuite):
    # The tests below run each of these on a variant of the plugin to which it applies.
    skips = (
        "test_an_immutable_array_cannot_be_written_through_a_view",
        "test_fixed_arrays_keep_their_values",
        "test_the_declaration_imports_no_framework",
    )

    @pytest.fixture(autouse=True)
    def _installed(self, monkeypatch):
        install(monkeypatch)


def name_and_arguments(fault):
    name, *arguments = fault.check if isinstance(fault.check, tuple) else (fault.check,)
    return f"test_{name}", arguments


def run_check(fault, folder):
    checks, (name, arguments) = ToySuite(), name_and_arguments(fault)
    checks.device = fault.device
    check = getattr(checks, name)
    if "tmp_path" in inspect.signature(check).parameters:
        folder.mkdir()
        arguments.append(folder)
    try:
        with np.errstate(all="warn"):  # which also undoes a fault's change to it
            check(*arguments)
    except pytest.skip.Exception as skip:
        pytest.fail(f"{name} skips: {skip}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::crossgrad.CrossgradWarning")
@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.name)
def test_a_broken_plugin_is_caught_and_told_what_to_fix(fault, monkeypatch, tmp_path):
    install(monkeypatch, *fault.given)
    run_check(fault, tmp_path / "right")
    install(monkeypatch, *fault.given, (fault.old, fault.new))
    with pytest.raises(AssertionError) as failure:
        run_check(fault, tmp_path / "broken")
    assert fault.advice in str(failure.value)


def test_every_check_has_a_broken_plugin():
    checks = {name for name in dir(Conformance) if name.startswith("test_")}
    assert checks - {name_and_arguments(fault)[0] for fault in faults.FAULTS} == {
        "test_the_declaration_imports_no_framework",  # see below
        # The core keeps these promises itself. They show that it does so with the plugin's arrays.
        "test_a_misused_backprop_raises_and_changes_no_gradient",
        "test_results_come_in_the_kind_of_array_that_went_in",
        "test_what_is_not_numeric_is_refused_by_position",
    }


def test_a_declaration_that_imports_its_framework_is_caught(monkeypatch, tmp_path):
    install(monkeypatch)
    declare(tmp_path, "toy", "crossgrad.frameworks", toy="toy_declaration")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "toy_declaration.py").write_text("import crossgrad.plugin")
    ToySuite().test_the_declaration_imports_no_framework()
    (tmp_path / "toy_declaration.py").write_text("import crossgrad.plugin, support.toy.nn")
    with pytest.raises(AssertionError, match="Only the modules in the Plugin's `hooks` may"):
        ToySuite().test_the_declaration_imports_no_framework()


def test_a_plugin_that_copies_gets_no_negative_stride(monkeypatch):
    strides = faults.before(faults.IMPORT, "kept.extend(arrays[0].strides)")
    plugin = install(monkeypatch, faults.declaring("borrows=False"), strides)
    cg.convert(np.ones((1, 4), "f")[::-1], "toy")
    assert plugin.kept == [16, 4]


@pytest.mark.parametrize(
    ("factory", "check"),
    [
        ("modes", "test_no_call_leaks_a_mode"),
        ("mixed_modes", "test_each_part_keeps_its_own_mode"),
        ("freeze_bias", "test_one_weight_may_be_frozen_alone"),
        ("native_adam", "test_a_native_optimizer_resumes_with_its_step_count"),
        ("regularized", "test_an_own_loss_is_reported"),
        ("constrained", "test_a_constraint_is_reported_and_not_written"),
        ("unconvertible_arrays", "test_arrays_that_are_not_dense_are_refused"),
    ],
)
def test_a_check_without_its_factory_skips_and_says_what_to_add(factory, check, monkeypatch):
    install(monkeypatch)
    monkeypatch.delattr(ToySuite, factory)
    with pytest.raises(pytest.skip.Exception, match=rf"supply `{factory}\(self"):
        getattr(ToySuite(), check)()


def test_live_modes_are_not_compared_with_themselves(monkeypatch):
    install(monkeypatch, ("            part.training = flag", "            pass"))
    monkeypatch.setattr(ToySuite, "modes", lambda self, model: vars(model.native))
    with pytest.raises(AssertionError, match="forward changed a mode"):
        ToySuite().test_no_call_leaks_a_mode()


PINNED = """
import pytest
from crossgrad.testing import ModelKit

class TestPinned(ModelKit):
    lacks = ("copy",)
    skips = ("test_listed_and_skips", "test_listed_and_passes", "test_in_part[True]")

    def test_listed_and_skips(self): pytest.skip("for a reason")
    def test_listed_and_passes(self): pass
    def test_not_listed_and_skips(self): pytest.skip("for a reason")
    def test_declared(self): self.require("copy")

    @pytest.mark.parametrize("skips", [False, True])
    def test_in_part(self, skips): skips and pytest.skip("for a reason")

class TestMisspelt(ModelKit):
    skips = ("test_absent",)

    def test_present(self): pass
"""


def test_listed_skips_are_held_in_both_directions(tmp_path):
    (tmp_path / "test_pinned.py").write_text(PINNED)
    output = run("-m", "pytest", "-q", "--tb=short", cwd=tmp_path, check=False, path=sys.path)
    assert "2 failed, 1 passed, 3 skipped, 1 error" in output
    assert "'test_listed_and_passes' passes. Remove it from `skips`" in output
    assert "'test_not_listed_and_skips' skips and is not in `skips`: for a reason" in output
    assert "`skips` names ['test_absent']" in output
