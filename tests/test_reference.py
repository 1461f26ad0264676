"""Every public name has an entry in the reference."""

import pkgutil
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
AUTHOR_MODULES = (
    "crossgrad.plugin",
    "crossgrad.embedding",
    "crossgrad.ops",
    "crossgrad.graph",
    "crossgrad.testing",
    "crossgrad.testing.ops",
    "crossgrad.testing.tables",
    "crossgrad.keras_support",
)


@pytest.fixture(scope="module")
def entries():
    """Return the object behind each `:::` line, by the path that the line gives."""
    text = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("api.md", "plugin-api.md"))
    return {path: pkgutil.resolve_name(path) for path in re.findall(r"^::: (\S+)$", text, re.MULTILINE)}


@pytest.mark.parametrize("module_name", AUTHOR_MODULES)
def test_the_reference_has_every_name_that_a_module_exports(module_name, entries):
    module = pkgutil.resolve_name(module_name)

    def has_entry(name):
        # An entry may use another module that exports the name. A module's own entry has its real name.
        value = getattr(module, name)
        paths = [path for path, shown in entries.items() if shown is value]
        return any(path.endswith(f".{name}") or path == getattr(value, "__name__", None) for path in paths)

    missing = [name for name in module.__all__ if not has_entry(name)]
    assert not missing, f"add a line `::: {module_name}.NAME` to docs/plugin-api.md for each of {missing}"
