import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import crossgrad as cg
from crossgrad._cli import digits, main

OURS = "torch tensorflow mxnet jax cupy thinc isolate"
DEMO = ("sklearn", "tqdm", "matplotlib")
DECLARATION = "from crossgrad.plugin import Plugin, hookimpl\nplugin = Plugin(module={!r}, hooks=({!r},))\n"


def crossgrad(*args, cwd, stderr=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "crossgrad", *args]
    environment = os.environ | environment
    return subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True)


def add_distribution(folder, group, name, source):
    """Put a one-module distribution in `folder`, where `python -m` finds it."""
    info = folder / f"{name}_dist-2.5.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-dist\nVersion: 2.5\n")
    (info / "entry_points.txt").write_text(f"[crossgrad.{group}]\n{name} = {name}_module\n")
    (folder / f"{name}_module.py").write_text(source)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """A folder of other people's plugins, most of them broken."""
    folder = tmp_path_factory.mktemp("plugins")
    noise = (
        "import os\nprint('hello')\nos.write(1, b'native')\nos.write(2, b'chatter')\n__version__ = '7.1'\n"
    )
    devices = "@hookimpl\ndef list_devices():\n    return {}\n"
    frameworks = {
        "loud": noise + DECLARATION.format("loud_module", "loud_module") + devices.format(["cpu", "gpu:0"]),
        "raises": "raise RuntimeError('no luck')",
        "bare": DECLARATION.format("absent_framework", "absent_framework"),
        "typo": DECLARATION.format("typo_module", "typo_module") + "@hookimpl\ndef forwrd(): pass\n",
        "blind": DECLARATION.format("blind_module", "blind_module") + devices.format("1 / 0"),
    }
    for name, source in frameworks.items():
        add_distribution(folder, "frameworks", name, source)
    timer = (
        "from crossgrad.plugin import hookimpl\n@hookimpl(wrapper=True)\ndef forward():\n    return (yield)\n"
    )
    add_distribution(folder, "extensions", "timer", timer)
    add_distribution(folder, "extensions", "faulty", "raise KeyError('oops')")
    return folder


def test_plugins_as_json(others):
    result = crossgrad("plugins", "--json", cwd=others, CROSSGRAD_DISABLE_PLUGINS=OURS)
    assert (result.returncode, result.stderr) == (0, "")
    rows = {row["name"]: row for row in json.loads(result.stdout)}
    assert rows["loud"] == {
        "name": "loud",
        "kind": "framework",
        "distribution": "loud-dist",
        "version": "2.5",
        "framework_version": "7.1",
        "hooks": ["list_devices"],
        "devices": ["cpu", "gpu:0"],
        "error": None,
    }
    assert (rows["numpy"]["version"], rows["numpy"]["framework_version"]) == (cg.__version__, np.__version__)
    assert [rows["timer"][key] for key in ("kind", "hooks", "error")] == ["extension", ["forward"], None]
    reasons = {
        "raises": "no luck",
        "bare": "absent_framework is not installed",
        "typo": "Did you mean 'forward'",
        "blind": "ZeroDivisionError",
        "faulty": "oops",
    }
    for name, reason in reasons.items():
        assert reason in rows[name]["error"]


def test_plugins_as_text_with_logs(others):
    result = crossgrad("plugins", "--verbose", cwd=others, CROSSGRAD_DISABLE_PLUGINS=f"{OURS} typo")
    assert "loud: loud-dist 2.5\n  framework:   7.1\n  devices:     cpu, gpu:0\n" in result.stdout
    assert re.search(r"faulty \(extension\): faulty-dist 2.5\n  cannot load: .*oops", result.stdout)
    assert re.search("typo: .*\n  cannot load: it is switched off", result.stdout)
    assert "chatter" in result.stderr and "hello" not in result.stdout


def test_inspect_is_wired_and_errors_have_no_traceback(tmp_path, capsys):
    cg.Linear(2, n_in=3).to_disk(tmp_path / "model")
    assert main(["inspect", str(tmp_path / "model")]) == 0
    assert "weight" in capsys.readouterr().out
    assert main(["inspect", str(tmp_path / "absent")]) == 1
    assert "absent" in capsys.readouterr().err


def test_the_demo_names_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert main(["demo"]) == 1
    assert re.search(r'sklearn.*pip install "\.\[demo\]"', capsys.readouterr().err, re.DOTALL)


@pytest.mark.needs(*DEMO, "torch", "tensorflow")
def test_the_demo_learns_quietly_and_leaves_only_its_plot(tmp_path, has):
    result = crossgrad("demo", "--plot", "demo.png", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    if has("mxnet"):
        assert "stages: torch, tensorflow, mxnet\n" in result.stdout
    else:
        assert "stages: torch, tensorflow\nmxnet is left out" in result.stdout
    accuracy = re.search(r"^test accuracy: (\d\.\d\d)$", result.stdout, re.MULTILINE)[1]
    assert float(accuracy) >= 0.95
    assert result.stdout.endswith(f"449 of 449 digits\ntest accuracy in torch: {accuracy}\n")
    assert os.listdir(tmp_path) == ["demo.png"]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.needs(*DEMO)
@pytest.mark.slow
def test_the_demo_without_frameworks_on_a_terminal(tmp_path):
    import pty
    import termios

    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    result = crossgrad(
        "demo", cwd=tmp_path, stderr=terminal, CROSSGRAD_DISABLE_PLUGINS=OURS, TQDM_MININTERVAL="9"
    )
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # Linux raises at the end
        while chunk := screen.read(4096):
            shown += chunk
    assert b"training: 100%" in shown
    assert "stages: none" in result.stdout and "torch is left out" in result.stdout
    assert "test accuracy: 0.9" in result.stdout
    assert "not translated: no stage is of a framework that can host" in result.stdout


@pytest.mark.needs(*DEMO)
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--plot", "absent/demo.png"], "absent does not exist"),
        (["--plot", "demo.txt"], "png"),
        (["--plot", "."], "it is a folder"),
        (["--stages", "trch"], "Did you mean 'torch'"),
        (["--stages", "numpy"], "no demo stage"),
    ],
)
def test_the_demo_refuses_bad_options_before_training(args, message, capsys):
    assert main(["demo", *args]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.needs("sklearn", "torch", "tensorflow")
@pytest.mark.slow
def test_mixed_precision_comes_within_two_points_of_float32():
    training, test = digits.load_digits()
    stages = ["torch", "tensorflow"]  # MXNet has no mixed precision
    cg.seed(0)
    start = digits.build_model(stages, training).get_params()
    accuracies, first_losses = {}, set()
    for precision in (False, "bfloat16", "float16"):
        cg.seed(0)
        model = digits.build_model(stages, training, mixed_precision=precision)
        model.set_params(start)
        first_loss, *_ = digits.train(model, training)
        first_losses.add(first_loss)
        accuracies[precision] = digits.accuracy(model, test)
    assert len(first_losses) == 3, "from the same start, each precision must round differently"
    assert accuracies[False] >= 0.95
    assert min(accuracies.values()) >= accuracies[False] - 0.02
