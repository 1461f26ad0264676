"""The `crossgrad` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .. import CrossgradError, __version__

COMMANDS = {
    "demo": "train one model across the installed frameworks, and translate it into one of them",
    "plugins": "list the installed plugins, and say why any cannot load",
    "inspect": "list what a checkpoint holds, and verify its checksums",
    "port": "write a model as source code for another framework, and check it",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="crossgrad",
        description="Train a model from one deep-learning framework inside a model from another.",
    )
    parser.add_argument("--version", action="version", version=f"crossgrad {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = importlib.import_module(f".{name}", __name__)
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CrossgradError, OSError) as error:
        print(f"crossgrad {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
