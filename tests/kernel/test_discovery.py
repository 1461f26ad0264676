"""Plugins load on use, and a broken one breaks only the calls that need it."""

import json

import pytest
from support.processes import declare, run, run_code

import crossgrad as cg

FRAMEWORKS = {"torch", "tensorflow", "keras", "mxnet", "jax", "cupy", "thinc"}
HEADER = "from crossgrad.plugin import Plugin, hookimpl\n"
BROKEN = {
    "raises": ("raise RuntimeError('no luck')", "RuntimeError: no luck"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "empty": ("", "must define `plugin"),
    "future": (HEADER + "plugin = Plugin(module='x', hooks=(), api=99)", "needs plugin API 99"),
    "misspelt": (
        HEADER + "plugin = Plugin(module='x', hooks=(__name__,))\n@hookimpl\ndef froward(handle): ...",
        "Did you mean 'forward'?",
    ),
    "stray": (
        HEADER + "plugin = Plugin(module='x', hooks=(__name__,))\n@hookimpl\ndef forward(colour): ...",
        "colour",
    ),
    "bare": (
        HEADER + "plugin = Plugin(module='absent_one', hooks=('absent_one',), install='get absent_one')",
        "absent_one is not installed. Install it (`get absent_one`)",
    ),
}


def imported_by(code):
    output = run_code(code + "\nimport sys; print('modules:', *sys.modules)")
    return set(output.partition("modules:")[2].split())


def test_importing_and_training_built_in_layers_imports_no_framework(has):
    lazy = {"catalogue", "safetensors", "ml_dtypes", "array_api_compat"}
    code = """
import numpy as np, crossgrad as cg
cg.seed(0)
model = cg.chain(cg.Linear(2), cg.Relu())
model.begin_update(np.ones((1, 3)))[1](np.ones((1, 2)))
model.finish_update(cg.Adam())"""
    assert not imported_by(code) & (FRAMEWORKS | lazy)


@pytest.mark.needs("torch", "tensorflow", "jax")
def test_wrapping_a_torch_module_imports_only_torch():
    code = "import torch, crossgrad as cg; cg.wrap(torch.nn.Linear(2, 2)).predict(torch.ones(2))"
    assert imported_by(code) & FRAMEWORKS == {"torch"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, (source, _) in BROKEN.items():
        (site / f"plugin_{name}.py").write_text(source)
        declare(site, f"plugin-{name}", "crossgrad.frameworks", **{name: f"plugin_{name}"})
    (site / "fine.py").write_text(HEADER + "plugin = Plugin(module='numpy', hooks=())")
    declare(site, "usurper", "crossgrad.frameworks", numpy="fine")
    declare(site, "fine", "crossgrad.frameworks", fine="fine")
    declare(site, "bad-extension", "crossgrad.extensions", bad="plugin_misspelt")
    return site


def test_broken_plugins_fail_alone(site):
    code = f"""
        import numpy as np, crossgrad as cg
        cg.seed(0)
        for name in {list(BROKEN)}:
            try:
                cg.convert(np.ones(2), name)
            except cg.PluginError as error:
                print(name, "->", " ".join(str(error).split()))
        print("works:", cg.Relu().predict(cg.convert(np.array([-1.0, 2.0]), "fine")))
    """
    lines = run_code(code, path=[site]).splitlines()
    for name, (_, reason) in BROKEN.items():
        assert any(line.startswith(f"{name} ->") and reason in line for line in lines), (name, lines)
    assert "works: [0. 2.]" in lines
    assert sum("The extension 'bad' is skipped" in line for line in lines) == 1


def test_the_listing_says_why(site):
    off = ",".join(FRAMEWORKS | {"fine"})
    output = run("-m", "crossgrad", "plugins", "--json", path=[site], CROSSGRAD_DISABLE_PLUGINS=off)
    rows = json.JSONDecoder().raw_decode(output)[0]
    errors = {row["name"]: row["error"] for row in rows if row["error"]}
    expected = {name: reason for name, (_, reason) in BROKEN.items()}
    expected |= {"numpy": "taken by crossgrad", "fine": "CROSSGRAD_DISABLE_PLUGINS", "bad": "froward"}
    for name, reason in expected.items():
        assert reason in errors[name]


def test_an_extension_wraps_hooks_and_their_defaults(tmp_path):
    (tmp_path / "spy.py").write_text(
        HEADER + "@hookimpl(wrapper=True)\ndef gradient_norm():\n"
        "    norm = yield\n    print('norm', norm)\n    return norm"
    )
    declare(tmp_path, "spy", "crossgrad.extensions", spy="spy")
    code = """
        import numpy as np, crossgrad as cg
        model = cg.Linear(1)
        model.begin_update(np.array([[2.0, 2.0]]))[1](np.ones((1, 1)))
        model.finish_update(cg.SGD(0.1, max_grad_norm=1))
    """
    assert "norm 3.0" in run_code(code, path=[tmp_path])
    assert "norm" not in run_code(code, path=[tmp_path], CROSSGRAD_DISABLE_PLUGINS="spy")


FAILING_EXTENSIONS = {
    "plain": "@hookimpl\ndef forward(inputs):\n    check(inputs)",
    "before": "@hookimpl(wrapper=True)\ndef forward(inputs):\n    check(inputs)\n    return (yield)",
    "after": "@hookimpl(wrapper=True, specname='forward')\ndef guard(inputs):\n"
    "    result = yield\n    check(inputs)\n    return result",
    "old_style": "@hookimpl(hookwrapper=True)\ndef forward(inputs):\n"
    "    (yield).get_result()\n    check(inputs)",
}


def test_an_extensions_error_names_it_and_the_models_own_error_does_not(tmp_path):
    for length, (name, hook) in enumerate(FAILING_EXTENSIONS.items(), 1):
        check = f"def check(inputs):\n    if len(inputs[0]) == {length}:\n        raise KeyError('mine')\n"
        (tmp_path / f"{name}.py").write_text(HEADER + check + hook)
    declare(tmp_path, "failing", "crossgrad.extensions", **{name: name for name in FAILING_EXTENSIONS})
    code = """
        import warnings, numpy as np, crossgrad as cg
        warnings.simplefilter("ignore")  # pluggy warns when an old-style wrapper raises
        model = cg.wrap(lambda x: x + np.ones(2), framework="numpy")
        for shape in [(1, 2), (2, 2), (3, 2), (4, 2), (5, 3), (5, 2)]:
            try:
                print(model.predict(np.ones(shape)).sum())
            except cg.CrossgradError as error:
                print(isinstance(error, KeyError), *str(error).split())
    """
    *from_extensions, from_model, result = run_code(code, path=[tmp_path]).splitlines()
    for name, line in zip(FAILING_EXTENSIONS, from_extensions, strict=True):
        assert line.startswith("True layer")
        assert line.endswith(f"the extension {name!r} raised in its `forward` hook: KeyError: 'mine'")
    assert "Check that this layer takes such an input" in from_model
    assert "extension" not in from_model
    assert result == "20.0"


def test_a_framework_without_its_plugin_says_what_to_install(has):
    name = next(name for name in ("mxnet", "thinc") if not has(f"crossgrad_{name}"))
    foreign = type("Block", (), {"__module__": f"{name}.layers"})()
    for call in (lambda: cg.convert([], name), lambda: cg.wrap(foreign)):
        with pytest.raises(cg.NoPluginError, match=f"pip install ./plugins/crossgrad-{name}"):
            call()


def test_a_misspelt_framework_gets_the_nearest_name():
    with pytest.raises(cg.NoPluginError, match="Did you mean 'torch'"):
        cg.convert([], "pytorch")
