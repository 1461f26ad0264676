"""Plugins made of `VjpHooks`, over three real frameworks and in each style, installed into this process."""

import contextlib
import dataclasses
import functools
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

from crossgrad._kernel import discovery, loading, tree
from crossgrad._kernel.framework import Framework
from crossgrad.plugin import ModuleParts, Modules, VjpHooks, convert, hookimpl

EXAMPLE = Path(__file__).parents[2] / "examples" / "crossgrad-autograd" / "crossgrad_autograd"


class Module:
    """Lists its variables in class attributes. Any attribute that is a module is a child."""

    weights = state = frozen = ()
    training = True

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Parameter:
    def __init__(self, value):
        self.value = value


def parts_of(module):
    children = {name: value for name, value in vars(module).items() if isinstance(value, Module)}
    return ModuleParts(children, module.weights, module.state, module.frozen)


class Generator:
    """The random state of all these plugins. `draws` counts the masks so far, and decides the next one."""

    draws = 0

    def mask(self, shape):
        self.draws += 1
        return 2 * (np.random.default_rng(self.draws).random(shape) < 0.5).astype("f")

    @hookimpl
    def get_random_state(self):
        return {"draws": np.array(self.draws)}

    @hookimpl
    def set_random_state(self, state):
        self.draws = int(state["draws"])
        return True


@functools.cache
def autograd_parts():
    import autograd.numpy as anp

    plugin = runpy.run_path(EXAMPLE / "__init__.py")["plugin"]
    example = runpy.run_path(EXAMPLE / "hooks.py")
    options = {"vjp": example["vjp"], "watch": example["watch"], "complex_gradients": "conjugate"}
    return anp, dataclasses.replace(plugin, hooks=()), options


@functools.cache
def jax_parts():
    import jax

    from crossgrad_jax import plugin

    def watch_backward(note, _, grad):
        return (None if isinstance(grad, jax.custom_derivatives.SymbolicZero) else note(grad),)

    watch = jax.custom_vjp(lambda array, note: array, nondiff_argnums=(1,))
    watch.defvjp(lambda array, note: (array.value, None), watch_backward, symbolic_zeros=True)
    options = {"watch": watch, "complex_gradients": "conjugate"}
    options["vjp"] = lambda function, primals: jax.vjp(function, *primals, has_aux=True)
    return jax.numpy, dataclasses.replace(plugin, hooks=("crossgrad_jax._arrays",)), options


@functools.cache
def torch_parts():
    import torch

    from crossgrad_torch import plugin

    class Watch(torch.autograd.Function):
        @staticmethod
        def forward(array, note):
            return array.clone()

        @staticmethod
        def setup_context(context, inputs, output):
            context.note = inputs[1]

        @staticmethod
        def backward(context, grad):
            return context.note(grad), None

    options = {"watch": Watch.apply, "complex_gradients": "torch"}
    options["vjp"] = lambda function, primals: torch.func.vjp(function, *primals, has_aux=True)
    options["is_inexact"] = lambda array: array.is_floating_point() or array.is_complex()
    return torch, dataclasses.replace(plugin, hooks=("crossgrad_torch._arrays",)), options


def torch_tape(function, primals):
    import torch

    leaves = [primal.detach().requires_grad_() for primal in primals]
    outputs, extras = function(*[leaf.clone() for leaf in leaves])

    def pullback(cotangents):
        pairs = zip(outputs, cotangents, strict=True)
        given = {y: dy for y, dy in pairs if dy is not None and y.requires_grad}
        if not given:
            return [None] * len(leaves)
        return torch.autograd.grad(list(given), leaves, list(given.values()), allow_unused=True)

    return [y.detach() for y in outputs], pullback, [extra.detach() for extra in extras]


def without_pullback(vjp):
    def at_once(function, primals, cotangents):
        outputs, pullback, _ = vjp(lambda *traced: (function(*traced), []), primals)
        return outputs, pullback(cotangents)

    return at_once


@contextlib.contextmanager
def installed(name, style, *, knows_draws=True, array_types=None, **changes):
    """Serve a framework with `VjpHooks`, in place of any plugin that it has."""
    xp, plugin, options = {"autograd": autograd_parts, "jax": jax_parts, "torch": torch_parts}[name]()
    if style == "replay":
        options = options | {"vjp": without_pullback(options["vjp"]), "has_pullback": False}
    elif style == "tape":
        options = options | {"vjp": torch_tape, "watch": None, "skips_unreached": True}
    holder = ModuleType("hooks_under_test")
    holder.generator = Generator()
    holder.hooks = VjpHooks(name, modules=Modules(Module, parts_of, value="value"), **options | changes)
    own = ["hooks_under_test:hooks", *["hooks_under_test:generator"] * knows_draws]
    plugin = dataclasses.replace(
        plugin,
        hooks=(*plugin.hooks, *own),
        array_types=plugin.array_types if array_types is None else array_types,
        model_types=(f"{__name__}.Module",),
    )
    framework = Framework(name, "under test", None, plugin)
    sys.modules[holder.__name__] = holder
    try:
        with (
            mock.patch.dict(discovery._discover().by_name, {name: framework}),
            mock.patch.dict(tree.roles, clear=True),
        ):
            yield SimpleNamespace(
                name=name,
                style=style,
                xp=xp,
                generator=holder.generator,
                array=lambda values: convert(np.asarray(values), name, copy=True),
            )
    finally:
        del sys.modules[holder.__name__]
        loading._loaded.pop(framework, None)
