"""Runs crossgrad's GPU tests and benchmarks with the frameworks that this Python already has.

`./dev test-gpu --pack` copies this file into its folder, as run.py. It uses no network and installs nothing.
Arguments that are not listed here go to pytest.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PACK = Path(__file__).resolve().parent
# These are compiled, or need something that is, so the pack cannot bring them.
NEEDED = ("numpy", "ml_dtypes", "pytest", "scipy")


def is_installed(module):
    return importlib.util.find_spec(module) is not None


def unpack_wheels(folder):
    """Unpack every wheel but those of plugins without a framework. Return the names of those frameworks."""
    absent = []
    for wheel in sorted(PACK.glob("wheels/*.whl")):
        _, is_plugin, framework = wheel.name.partition("-")[0].partition("crossgrad_")
        if is_plugin and not is_installed(framework):
            absent.append(framework)
            continue
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return absent


def report_frameworks(absent, env):
    """Print what each framework sees, and return whether any of them sees a GPU."""
    listing = subprocess.run(
        [sys.executable, "-m", "crossgrad", "plugins", "--json"], env=env, stdout=subprocess.PIPE, check=False
    )
    if not listing.stdout:
        sys.exit("run.py: crossgrad does not start with this Python")
    rows = json.loads(listing.stdout)
    print(f"Python {sys.version.split()[0]}")
    for row in rows:
        print(f"found {row['name']} {row['framework_version']}: {row['error'] or ', '.join(row['devices'])}")
    print(f"left out, since they are not installed: {', '.join(absent) or 'nothing'}", flush=True)
    return any(device.startswith("gpu") for row in rows for device in row["devices"] or ())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--no-bench", action="store_true", help="leave out the benchmarks")
    parser.add_argument("--stand-in", action="store_true", help="rehearse on the CPU, which proves no GPU")
    return parser.parse_known_args()


def main():
    options, pytest_args = parse_arguments()
    if sys.version_info < (3, 11):  # noqa: UP036
        return "run.py: crossgrad needs Python 3.11 or later"
    if missing := [name for name in NEEDED if not is_installed(name)]:
        return f"run.py: this Python lacks {', '.join(missing)}. Install that beside the frameworks."
    with tempfile.TemporaryDirectory() as site:
        absent = unpack_wheels(site)
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path}
        env.pop("CROSSGRAD_TEST_HAS", None)
        if options.stand_in:
            env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}

        def passes(*args):
            return subprocess.run([sys.executable, *args], env=env, cwd=PACK, check=False).returncode == 0

        def tests_pass(*args):
            return passes("-m", "pytest", "-q", "-p", "no:cacheprovider", *args, *pytest_args)

        if not report_frameworks(absent, env) and not options.stand_in:
            tests_pass("-m", "gpu", "--maxfail=1")  # The first failure shows what a framework says.
            return "run.py: FAILED, since no framework sees a GPU"
        outcomes = {"tests": tests_pass("-m", "stand_in" if options.stand_in else "gpu")}
        if not options.no_bench:
            rehearsal = ["--device", "cpu", "--sizes", "tiny", "--rounds", "2"] if options.stand_in else []
            outcomes["benchmarks"] = passes("benchmarks/gpu.py", *rehearsal)
    summary = ", ".join(f"{part} {'passed' if ok else 'FAILED'}" for part, ok in outcomes.items())
    print(f"run.py: {summary}, {'on the CPU alone' if options.stand_in else 'on the GPU'}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
