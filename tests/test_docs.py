"""Runs the Python blocks of every page and README, and holds the pages' lists of names to the code.

A page's blocks run in order, in one namespace, in a temporary folder. `<!-- needs: torch, jax -->` names the
page's modules, and `<!-- not run: reason -->` on the line before a block leaves that block out.
All pages share this process, so that each framework is imported once.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from crossgrad import hookspecs
from crossgrad.ops import Ops

ROOT = Path(__file__).parent.parent
PATTERNS = ("*.md", "docs/**/*.md", "plugins/*/README.md", "examples/**/README.md")
FENCE = re.compile(r"\s*(?P<marks>`{3,}|~{3,})\s*(?P<language>\w*)")
NEEDS = re.compile(r"^\s*<!-- needs:(.*?)-->\s*$", re.MULTILINE)
NOT_RUN = re.compile(r"\s*<!-- not run: \S.*-->")


def script_of(text):
    """Return a page's code, each line where the page has it, so that a traceback points into the page."""
    lines = text.splitlines()
    script = [""] * len(lines)
    opened, start = None, 0
    for number, line in enumerate(lines):
        if opened is None:
            opened, start = FENCE.match(line), number
        elif line.strip() == opened["marks"]:
            if opened["language"] in ("python", "py") and not (start and NOT_RUN.match(lines[start - 1])):
                block = "".join(f"{each}\n" for each in lines[start + 1 : number])
                script[start + 1 : number] = textwrap.dedent(block).splitlines()
            opened = None
    if opened:
        raise ValueError(f"the block at line {start + 1} is never closed")
    return "\n".join(script) + "\n"


def needs_of(text):
    return [module for listed in NEEDS.findall(text) for module in listed.replace(",", " ").split()]


def pages():
    for path in sorted(path for pattern in PATTERNS for path in ROOT.glob(pattern)):
        text = path.read_text(encoding="utf-8")
        if script_of(text).strip():
            marks = pytest.mark.needs(*needs_of(text))
            yield pytest.param(path, id=path.relative_to(ROOT).as_posix(), marks=marks)


def run_page(path, folder):
    """Run a page as a script in `folder`, then undo what it did to the environment and to imports."""
    script = folder / f"page_{path.stem}.py"
    script.write_text(script_of(path.read_text(encoding="utf-8")), encoding="utf-8")
    environment = dict(os.environ)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.syspath_prepend(folder)
            patch.setattr(sys, "argv", [str(script)])
            runpy.run_path(str(script), run_name="__main__")
    finally:
        os.environ.clear()
        os.environ.update(environment)
        for name in {each.stem for each in folder.iterdir()} & set(sys.modules):
            if Path(getattr(sys.modules[name], "__file__", None) or "").is_relative_to(folder):
                del sys.modules[name]


@pytest.mark.parametrize("path", list(pages()))
@pytest.mark.slow
def test_page_runs(path, tmp_path):
    run_page(path, tmp_path)


SAMPLE = """\
<!-- needs: torch, jax -->
```python
width = 3
```
<!-- not run: an outline -->
```python
width = 4
```
````markdown
```python
width = 5
```
````
- In a list:

    ```python title="last"
    raise KeyError(width)
    ```
"""


def test_blocks_share_a_namespace_and_fail_at_the_pages_own_line(tmp_path):
    (tmp_path / "sample.md").write_text(SAMPLE)
    with pytest.raises(KeyError, match="3") as caught:
        run_page(tmp_path / "sample.md", tmp_path)
    assert "raise KeyError" in SAMPLE.splitlines()[caught.traceback[-1].lineno]
    assert needs_of(SAMPLE) == ["torch", "jax"]


def test_an_unclosed_block_is_an_error():
    with pytest.raises(ValueError, match="line 2"):
        script_of("text\n```python\nwidth = 3\n")


def test_the_reference_lists_every_hook_in_the_order_of_the_spec():
    listed = re.findall(
        r"^::: crossgrad\.hookspecs\.(\w+)$", (ROOT / "docs/plugin-api.md").read_text(), re.MULTILINE
    )
    assert listed == [name for name, value in vars(hookspecs).items() if hasattr(value, "crossgrad_spec")]


def table_of(page, header):
    """Return the rows of the table with that header. Each cell is the list of the names that it quotes."""
    table = (ROOT / page).read_text(encoding="utf-8").split(f"{header}\n")[1].split("\n\n")[0]
    rows = [line.strip("|").split("|") for line in table.splitlines()[1:]]
    return [[re.findall(r"`([\w.-]+)`", cell) for cell in row] for row in rows]


PRINT_CORE_NAMES = """
import json
import crossgrad as cg
from crossgrad._kernel.discovery import all_frameworks

of_plugins = {name for framework in all_frameworks() for name in framework.plugin.layers}
tables = vars(cg.registry).items()
print(json.dumps([[kind, name] for kind, table in tables for name in table.get_all().keys() - of_plugins]))
"""


def test_the_manual_lists_the_names_that_the_core_registers():
    # Other tests register names of their own, so this asks a new process.
    registered = json.loads(subprocess.check_output([sys.executable, "-c", PRINT_CORE_NAMES]))
    rows = table_of("docs/config.md", "| table | names | factories |")
    assert sorted([kind, name] for (kind,), names, _ in rows for name in names) == sorted(registered)


def test_the_manual_lists_the_names_that_the_plugins_declare():
    # No environment has every plugin, so this reads their declarations.
    declared = {}
    for path in ROOT.glob("plugins/*/crossgrad_*/__init__.py"):
        if layers := re.search(r"layers=\{(.*?)\}", path.read_text(encoding="utf-8"), re.DOTALL):
            declared[path.parents[1].name] = re.findall(r'"(.+?)":', layers[1])
    assert {plugin: names for (plugin,), names in table_of("docs/config.md", "| plugin | name |")} == declared


def test_the_theano_style_names_lead_from_no_operation_to_a_real_one():
    rows = table_of("docs/ops.md", "| there | here |")
    assert sum(len(there) for there, _ in rows) >= 33
    for there, here in rows:
        assert not any(hasattr(Ops, name) for name in there), there
        assert here, there
        assert all(hasattr(Ops, name) for name in here), here
