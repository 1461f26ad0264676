"""Bad arguments, bad factories, and environments that will not do."""

import json
import re
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from support.processes import run_code

import crossgrad as cg
from crossgrad_isolate import RemoteError, WorkerError, isolate
from crossgrad_isolate._parent.environment import objection


@pytest.fixture
def bare_python(tmp_path, monkeypatch):
    """The interpreter of an environment with nothing in it, and its site-packages."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    return tmp_path / "env/bin/python", site


def installs_into(python):
    return f"`{re.escape(str(python))} -m pip install "


def test_a_wrong_interpreter_path_says_what_to_pass(tmp_path):
    with pytest.raises(WorkerError, match=r"nowhere/python.*No such file.*python=.*-m pip install"):
        isolate("a:b", python=tmp_path / "nowhere/python")
    with pytest.raises(WorkerError, match="old-env/bin/python"):
        isolate("a:b", python=tmp_path)


def test_windows_gets_an_error_that_names_the_way_out():
    output = run_code("""
        import os, select, signal, sys
        import crossgrad as cg
        import crossgrad_isolate

        del os.register_at_fork, os.killpg, os.memfd_create, select.poll, signal.SIGKILL
        sys.modules["fcntl"] = None
        cg.convert([], "isolate")
        sys.platform = "win32"
        try:
            crossgrad_isolate.isolate("a:b")
        except cg.NotSupportedError as error:
            print(error)
    """)
    assert re.fullmatch(r"cannot isolate 'a:b' on Windows: .* Run under WSL, .*\n", output)


def test_a_program_that_is_not_python_says_so():
    with pytest.raises(WorkerError, match=r"(?s)exit status 1.*Check that this is an interpreter"):
        isolate("a:b", python="false")


def test_a_missing_crossgrad_says_what_to_install_where(bare_python):
    python, _ = bare_python
    with pytest.raises(WorkerError, match=f"crossgrad is not installed for .*{installs_into(python)}"):
        isolate("a:b", python=python)


def test_another_version_of_crossgrad_says_what_to_install_where(bare_python):
    python, site = bare_python
    (site / "crossgrad.py").write_text("__version__ = '0.0.9'")
    words = f"has crossgrad 0.0.9 and this process has {cg.__version__}.*{installs_into(python)}"
    with pytest.raises(WorkerError, match=words):
        isolate("a:b", python=python)


def test_a_crossgrad_that_cannot_be_imported_says_why(bare_python):
    python, site = bare_python
    (site / "crossgrad").symlink_to(Path(cg.__file__).parent)
    with pytest.raises(WorkerError, match=f"No module named 'numpy'.*{installs_into(python)}"):
        isolate("a:b", python=python)


def test_an_old_python_is_told_apart():
    survey = {"python": [3, 8, 10], "crossgrad": None, "problem": None}
    assert "is Python 3.8.10, and crossgrad needs 3.11" in objection("old/python", survey)


def test_the_worker_needs_the_core_alone_and_names_a_missing_plugin(bare_python, tmp_path, monkeypatch):
    python, site = bare_python
    for name in ("crossgrad", "numpy", "pluggy"):
        package = Path(sys.modules[name].__file__).parent
        for folder in (package, *package.parent.glob(f"{name}.libs")):
            (site / folder.name).symlink_to(folder)
    (tmp_path / "legacy.py").write_text(
        "import crossgrad as cg\n"
        "def relu(): return cg.Relu()\n"
        "def block(): return type('Block', (), {'__module__': 'mxnet.gluon'})()\n"
    )
    monkeypatch.chdir(tmp_path)
    with isolate("legacy:relu", python=python) as model:
        np.testing.assert_array_equal(model.predict(np.array([-1.0, 2.0])), [0, 2])
    with pytest.raises(cg.NoPluginError, match=f"crossgrad-mxnet.*{re.escape(str(python))} -m pip"):
        isolate("legacy:block", python=python)


@pytest.mark.parametrize(
    ("factory", "kind", "words"),
    [
        ("absent.models:build", ImportError, "no module 'absent.models' in .* or installed for"),
        ("plain_guests:acter", ValueError, "Did you mean 'actor'"),
        ("plain_guests:np", TypeError, "is no function"),
        ("plain_guests:nothing", TypeError, "returned None"),
        ("plain_guests:not_a_model", TypeError, "no plugin owns"),
        ("plain_guests:own_format_in_a_chain", cg.NotSupportedError, "layer 0 .* Split it"),
    ],
)
def test_a_bad_factory_says_what_is_wrong(remote, factory, kind, words):
    with pytest.raises(kind, match=words):
        remote(factory)


def test_a_factory_that_raises_gives_its_traceback(start):
    with pytest.raises(RemoteError, match=r"(?s)cannot isolate.*TrayEmpty: 'no paper'.*in failing"):
        start("plain_guests:failing")


@pytest.mark.parametrize(
    ("factory", "options", "words"),
    [
        (json.loads, {}, "module:function"),
        ("legacy.build", {}, "module:function"),
        ("legacy.py/x:build", {}, "module:function"),
        ("__main__:build", {}, "move build into a module"),
        ("a:b", {"timeout": 0}, "timeout must be"),
        ("a:b", {"timeout": float("nan")}, "timeout must be"),
        ("a:b", {"timeout": "60"}, "timeout must be"),
        ("a:b", {"kwargs": [1]}, "kwargs must be"),
        ("a:b", {"env": {"THREADS": 1}}, "env must be"),
        ("a:b", {"python": 3.11}, "python must be"),
    ],
)
def test_bad_arguments_are_refused(factory, options, words):
    with pytest.raises(cg.CrossgradError, match=words):
        isolate(factory, **options)


def test_env_and_name_reach_the_model(start):
    model = start("plain_guests:actor", env={"GREETING": "hello"}, name="old")
    assert model.predict((np.ones(1), "getenv", "GREETING")) == "hello"
    assert repr(model) == f"old (numpy, in process {model.pid})"


def test_the_worker_runs_on_a_core_without_the_newer_helpers(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, crossgrad.plugin\n"
        "for name in ('keep_old_paths', 'private_api', 'missing_api', 'BoundedCache'):\n"
        "    delattr(crossgrad.plugin, name)\n"
        "os.environ['HELPERS'] = 'removed'\n"
    )
    model = start("plain_guests:actor", env={"PYTHONPATH": str(tmp_path)})
    assert model.predict((np.ones(1), "getenv", "HELPERS")) == "removed"
