"""Runs the benchmarks that this environment can, each in its own process.

./dev bench [steps overheads finetuning embedding hosting penalty translation isolation checkpoints ops]
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

NAMES = (
    "steps",
    "overheads",
    "finetuning",
    "embedding",
    "hosting",
    "penalty",
    "translation",
    "isolation",
    "checkpoints",
    "ops",
)


def main():
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - set(NAMES):
        sys.exit(f"no benchmark called {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    commands = {name: [] for name in chosen}
    if importlib.util.find_spec("mxnet"):  # the other set has run all that does not need MXNet
        commands = {name: args for name, args in (("steps", ["gluon"]), ("ops", [])) if name in chosen}
    for name, args in commands.items():
        print(f"\n## {name}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *args], check=True)


if __name__ == "__main__":
    main()
