"""The example plugin and extension, each installed from its own wheel, and the tutorial's other plugins."""

import re
import shutil
from pathlib import Path

import pytest
from support.processes import declare, run, run_code

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PLUGIN = EXAMPLES / "crossgrad-autograd"
RELEASED_PLUGIN = ROOT / "tests" / "released" / "6b25c31" / "example_plugin"
TUTORIAL = (ROOT / "docs" / "plugin-tutorial.md").read_text(encoding="utf-8")

pytestmark = pytest.mark.needs("autograd", "torch", "hatchling")


def install(projects, folder):
    """Build each project's wheel, and return the folder that they are installed in."""
    wheels, site = folder / "wheels", folder / "site"
    for project in projects:
        run("-m", "hatchling", "build", "-t", "wheel", "-d", wheels, cwd=project)
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *wheels.glob("*.whl"))
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install([PLUGIN, EXAMPLES / "crossgrad-timer"], tmp_path_factory.mktemp("examples"))


def passed_checks(*arguments, path, cwd):
    """Run a suite, which must not fail, and return how many of its checks passed."""
    output = run("-m", "pytest", "-q", *arguments, path=[path], cwd=cwd, CROSSGRAD_DISABLE_PLUGINS="timer")
    return int(re.search(r"(\d+) passed", output)[1])


@pytest.mark.parametrize(("suite", "at_least"), [("test_conformance.py", 145), ("test_host.py", 48)])
def test_the_example_plugin_passes_the_kit(site, suite, at_least, tmp_path):
    shutil.copy(PLUGIN / "tests" / suite, tmp_path)
    assert passed_checks(path=site, cwd=tmp_path) >= at_least


def test_the_example_is_a_guest_in_under_60_lines_and_a_host_in_under_60_more():
    lengths = {path.name: len(path.read_text().splitlines()) for path in PLUGIN.glob("crossgrad_*/**/*.py")}
    assert lengths.pop("host.py") < 60
    assert sum(lengths.values()) < 60


def test_it_chains_with_torch_while_the_extension_times_both(site):
    code = """
        import autograd.numpy as anp, numpy as np, torch
        import crossgrad as cg, crossgrad_timer

        def wave(params, x):
            return anp.sin(x * params["w"])

        X, w = np.linspace(-1, 1, 12, dtype="f").reshape(4, 3), np.array([1, 2, 3], "f")
        head = torch.nn.Linear(3, 2)
        model = cg.chain(cg.wrap(wave, framework="autograd", params={"w": w}), head)
        dX = model.begin_update(X)[1](np.ones((4, 2)))

        x, twin = torch.tensor(X, requires_grad=True), torch.tensor(w, requires_grad=True)
        head(torch.sin(x * twin)).sum().backward()
        np.testing.assert_allclose(dX, x.grad, atol=1e-6)
        np.testing.assert_allclose(model.get_grads()["0.w"], twin.grad, atol=1e-6)
        assert all(each.forward > 0 and each.backward > 0 for each in crossgrad_timer.timings.values())
        print(crossgrad_timer.report())
    """
    assert re.search(r"wave: 1 calls, .*\nLinear: 1 calls, ", run_code(code, path=[site]))


def test_the_tutorial_shows_the_example_as_it_is():
    for name in (
        "crossgrad_autograd/__init__.py",
        "crossgrad_autograd/hooks.py",
        "tests/test_conformance.py",
    ):
        assert f"```python\n{(PLUGIN / name).read_text()}```" in TUTORIAL, name


def follow_tutorial(heading, folder):
    """Write a section's blocks into the files that their comments name."""
    section = TUTORIAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"the tests (write|add) it to (\S+) -->\n```\w+\n(.*?)```", section, re.DOTALL)
    for verb, name, code in blocks:
        path = folder / name
        path.write_text(code if verb == "write" else path.read_text() + code)


def test_the_tutorials_first_plugin_has_ten_lines_and_gives_right_numbers(tmp_path):
    follow_tutorial("Ten lines", tmp_path)
    assert len([line for line in (tmp_path / "tiny_autograd.py").read_text().splitlines() if line]) == 10
    site = install([tmp_path], tmp_path)
    (tmp_path / "tiny_autograd.py").unlink()
    run("train.py", path=[site], cwd=tmp_path)
    # As the tutorial says, it cannot replay dropout, and it imports its framework early.
    suite = (PLUGIN / "tests" / "test_conformance.py").read_text()
    (tmp_path / "test_tiny.py").write_text(suite + 'TestAutograd.lacks += ("dropout", "random_state")\n')
    assert passed_checks("-k", "not imports_no_framework", path=site, cwd=tmp_path) >= 135


def test_the_tutorials_plugin_for_modules_passes_the_kit(tmp_path):
    shutil.copytree(PLUGIN, tmp_path, dirs_exist_ok=True)
    follow_tutorial("A module class", tmp_path)
    declare(tmp_path, "crossgrad-autograd", "crossgrad.frameworks", autograd="crossgrad_autograd")
    assert passed_checks("tests/test_conformance.py::TestModules", path=tmp_path, cwd=tmp_path) >= 155


def test_the_released_example_plugin_still_trains(tmp_path):
    declare(tmp_path, "crossgrad-autograd", "crossgrad.frameworks", autograd="crossgrad_autograd")
    code = """
        import numpy as np, crossgrad as cg

        X, w = np.array([[1.0, -2.0], [0.5, 3.0]]), np.array([2.0, 3.0])
        model = cg.wrap(lambda p, x: x * p["w"] ** 2, framework="autograd", params={"w": w, "unused": w})
        np.testing.assert_allclose(model.begin_update(X)[1](X), X * w**2)
        model.finish_update(cg.SGD(0.1, weight_decay=1.0))
        params = model.copy().get_params()
        np.testing.assert_allclose(params["w"], 0.9 * w - 0.2 * w * (X * X).sum(0))
        np.testing.assert_array_equal(params["unused"], w)
    """
    run_code(code, path=[tmp_path, RELEASED_PLUGIN])


def test_the_kit_catches_the_released_example_decaying_an_idle_weight(tmp_path):
    declare(tmp_path, "crossgrad-autograd", "crossgrad.frameworks", autograd="crossgrad_autograd")
    shutil.copy(PLUGIN / "tests" / "test_conformance.py", tmp_path)
    checks = "only_feeds_an_output_without_a_gradient or an_unused_weight_does_not_move"
    output = run(
        "-m", "pytest", "-q", "-k", checks, path=[tmp_path, RELEASED_PLUGIN], cwd=tmp_path, check=False
    )
    assert "2 failed, 2 passed" in output
    assert re.search(r"AssertionError: backward must leave out a weight that only feeds outputs", output)
