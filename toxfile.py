"""Gives tox the sessions of noxfile.py as its environments."""

import subprocess
import sys
from pathlib import Path

from tox.config.loader.memory import MemoryLoader
from tox.config.types import EnvList
from tox.plugin import impl


@impl
def tox_add_core_config(core_conf):
    listing = subprocess.check_output([sys.executable, Path(__file__).with_name("dev"), "list"], text=True)
    names = [line.split()[0] for line in listing.splitlines()]
    core_conf.loaders.insert(0, MemoryLoader(env_list=EnvList(names)))
