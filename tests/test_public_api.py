"""Pins the public names and signatures. Add to public_api.txt freely; a changed line can break programs."""

import inspect
import pkgutil
from pathlib import Path

MODULES = (
    "crossgrad",
    "crossgrad.plugin",
    "crossgrad.hookspecs",
    "crossgrad.embedding",
    "crossgrad.testing",
    "crossgrad.ops",
    "crossgrad.testing.ops",
    "crossgrad.driver",
    "crossgrad.graph",
    "crossgrad.graph.op",
    "crossgrad.graph.lower",
    "crossgrad.testing.tables",
    "crossgrad.keras_support",
)


def signature_of(function):
    """Return the names, kinds and defaults, without annotations or addresses."""
    parameters = [
        each.replace(annotation=each.empty, default=... if callable(each.default) else each.default)
        if each.default is not each.empty
        else each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("crossgrad")


def describe(name, value):
    if not is_ours(value) or not (inspect.isclass(value) or inspect.isroutine(value)):
        yield name
    elif not inspect.isclass(value):
        yield name + signature_of(value)
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + ("" if getattr(value, "_is_protocol", False) else signature_of(value))
        exported_bases = [base for base in value.__mro__[1:] if base.__name__ in ("Model", "ModelKit")]
        for member in dir(value):
            own = any(member in vars(base) for base in value.__mro__ if is_ours(base))
            if (
                own
                and not member.startswith(("_", "test_"))
                and not any(hasattr(b, member) for b in exported_bases)
            ):
                attribute = getattr(value, member)
                yield f"{name}.{member}" + (
                    signature_of(attribute)
                    if inspect.isfunction(attribute) or inspect.ismethod(attribute)
                    else ""
                )


def public_api():
    for module_name in MODULES:
        module = pkgutil.resolve_name(module_name)
        hooks = [name for name, value in vars(module).items() if hasattr(value, "crossgrad_spec")]
        for name in sorted(getattr(module, "__all__", hooks)):
            yield from describe(f"{module_name}.{name}", getattr(module, name))


def test_the_public_api_is_as_recorded():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
