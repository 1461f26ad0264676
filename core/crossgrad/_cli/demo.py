"""`crossgrad demo`: trains a chain with one stage from each framework, reloads it and translates it."""

import argparse
import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .. import Model, NoPluginError, StateError, convert, seed, translate
from .._kernel.discovery import DEMO_FRAMEWORKS, get_framework
from .._kernel.loading import hooks_of
from ..plugin import to_numpy, with_context
from . import digits, plot
from .loading import add_verbose, diverted_output, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the loss curve and some predictions")
    parser.add_argument(
        "--stages",
        nargs="+",
        metavar="FRAMEWORK",
        help=f"the stages, in order (default: those installed of {', '.join(DEMO_FRAMEWORKS)})",
    )
    add_verbose(parser)


def run(args: argparse.Namespace) -> int:
    _require("sklearn", "tqdm", *(["matplotlib"] if args.plot else []))
    from tqdm import tqdm

    if args.plot:
        plot.check_target(args.plot)
    for name in args.stages or ():
        get_framework(name).check()
    training, test = digits.load_digits()
    # Each framework has its own threads, which would spin while the others work.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with diverted_output(args.verbose):
        problems = {name: _problem_of(name) for name in args.stages or DEMO_FRAMEWORKS}
        stages = args.stages or [name for name, problem in problems.items() if problem is None]
        seed(0)
        model = digits.build_model(stages, training)
    names = ", ".join(stages) or "none (built-in layers only)"
    print(f"stages: {names}")
    for name, problem in problems.items():
        if problem:
            print(f"{name} is left out: {problem}")
    print(model, flush=True)

    losses = []
    with tqdm(digits.train(model, training), "training", digits.EPOCHS, unit="epoch", disable=None) as bar:
        for loss in bar:
            losses.append(loss)
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
    print(f"training loss: {losses[0]:.4f} in the first epoch, {losses[-1]:.4f} in the last")

    reloaded = digits.build_model(stages, training)
    print(f"saved and reloaded: {_reload(model, reloaded, test):,} bytes, same outputs")
    result = f"test accuracy: {digits.accuracy(reloaded, test):.2f}"
    print(result, flush=True)
    if args.plot:
        plot.draw(args.plot, f"stages: {names}; {result}", losses, test, digits.classify(reloaded, test))
        print(f"plot: {args.plot}")
    with diverted_output(args.verbose), _own_temporary_folder():
        ending = _translation_report(reloaded, stages, test)
    print(ending)
    return 0


def _require(*modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise with_context(
            ModuleNotFoundError(", ".join(missing)),
            "the `demo` extra is not installed",
            'Install it (in a checkout: `pip install ".[demo]"`).',
        )


def _problem_of(name: str) -> str | None:
    try:
        return load(get_framework(name))
    except NoPluginError:
        return f"its plugin is not installed (in a checkout: `pip install ./plugins/crossgrad-{name}`)"


def _reload(model: Model, fresh: Model, test: digits.Digits) -> int:
    """Load the model's checkpoint into a model with other weights, and return the file's size."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.safetensors")
        model.to_disk(path)
        fresh.from_disk(path)
        size = path.stat().st_size
    if not np.allclose(fresh.predict(test.X), model.predict(test.X), rtol=1e-5, atol=1e-5):
        raise StateError("the reloaded model's outputs differ from the trained model's. Please report this.")
    return size


@contextlib.contextmanager
def _own_temporary_folder() -> Iterator[None]:
    """Remove what a framework's tracer leaves in the temporary folder, such as a folder for its cache."""
    usual = tempfile.tempdir
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder
        try:
            yield
        finally:
            tempfile.tempdir = usual


def _translation_report(model: Model, stages: Sequence[str], test: digits.Digits) -> str:
    """Translate the model into the first stage's framework that can host it, and score the result."""
    hooks = {name: hooks_of(get_framework(name)) for name in stages}
    hosts = [name for name in stages if {"host_program", "porter"} <= set(hooks[name].implemented)]
    if not hosts:
        return "not translated: no stage is of a framework that can host a translated model"
    for name in stages:
        if "trace" not in hooks[name].implemented:
            return f"not translated: the {name} plugin cannot trace its stage"
    host = hosts[0]
    layer = translate(model, host, test.X[: digits.BATCH], train=False)
    # Each framework calls its layers in its own way, which its porter knows.
    porter = hooks[host].porter()
    output, _ = porter.call(layer, porter.variables_of(layer), [convert(test.X, host)], {}, train=False)
    labels = to_numpy(output).argmax(axis=1)
    alike = np.sum(labels == digits.classify(model, test))
    return (
        f"translated into {host} alone: same answer for {alike} of {len(labels)} digits\n"
        f"test accuracy in {host}: {np.mean(labels == test.Y):.2f}"
    )
