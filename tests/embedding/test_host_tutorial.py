"""The host tutorial shows the example plugin as it is, and its loop trains."""

import re
from pathlib import Path

import pytest
from support.processes import declare, run_code

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "crossgrad-autograd"
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/host-tutorial.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", ["crossgrad_autograd/host.py", "tests/test_host.py"])
def test_it_shows_the_example_as_it_is(name):
    assert (EXAMPLE / name).read_text("utf-8") in BLOCKS


@pytest.mark.needs("autograd", "torch")
def test_its_loop_trains_a_torch_module_under_autograd(tmp_path):
    (loop,) = [block for block in BLOCKS if 'cg.embed(module, "autograd")' in block]
    declare(tmp_path, "crossgrad-autograd", "crossgrad.frameworks", autograd="crossgrad_autograd")
    run_code(loop, path=[tmp_path, EXAMPLE])
