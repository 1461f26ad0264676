"""Running Python in a new process, with distributions that only it can see."""

import os
import subprocess
import sys
import textwrap


def declare(folder, distribution, group, **entry_points):
    """Make a distribution in `folder` that has these entry points."""
    info = folder / f"{distribution.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def xla_flags():
    """Return the variable that makes JAX in a new process, without TensorFlow, compile as it does here."""
    flags = (os.environ.get(name, "") for name in ("CROSSGRAD_TEST_XLA_FLAGS", "XLA_FLAGS"))
    return {"XLA_FLAGS": " ".join(flags).strip()}


def run(*args, path=(), check=True, cwd=None, **variables):
    """Run the interpreter with these arguments, and return all that it printed."""
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    result = subprocess.run(
        [sys.executable, *map(str, args)], env=env, cwd=cwd, text=True, capture_output=True, timeout=600
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0 or not check, output
    return output


_HIDING = """
import importlib.machinery, sys

class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {names!r} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
"""


def run_code(code, without=(), **options):
    """Run a script, for which the packages in `without` are not installed."""
    hiding = _HIDING.format(names=without) if without else ""
    return run("-c", hiding + textwrap.dedent(code), **options)
