"""Finds the install commands in the docs, and runs them as a user would type them."""

import contextlib
import ensurepip
import os
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .environments import distributions, new_environment, torch_wheel, uv
from .matrix import LINUX, ROOT, UNAVAILABLE

PAGES = ("*.md", "docs/**/*.md", "plugins/*/README.md")
# A command ends with its line, at a comment, or with the backticks around it.
COMMAND = re.compile(r"\bpip install ([^`\n]+?)(?=`|\s+#|$)", re.MULTILINE)
# The others install no part of crossgrad, or hold a placeholder for the reader's own path.
FROM_THE_CLONE_OR_ITS_URL = re.compile(r'"?(\.|git\+\$REPO)')


@dataclass(frozen=True)
class Command:
    """What follows `pip install` on a page."""

    arguments: str

    @property
    def plugins(self):
        return re.findall(r"plugins/crossgrad-(\w+)", self.arguments)

    @property
    def has_demo(self):
        return "[demo]" in self.arguments

    @property
    def can_run_here(self):
        has_wheels = LINUX or "[cuda" not in self.arguments
        return has_wheels and UNAVAILABLE.isdisjoint(self.plugins)


class Clone:
    """A clone of the last commit, with one environment at a time beside it.

    Attributes:
        python: That environment's interpreter.
        variables: The environment variables to run its programs with.
    """

    def __init__(self, session, folder):
        self._session, self._source, self._env = session, folder / "clone", folder / "env"
        session.run("git", "clone", "-q", ROOT, self._source, external=True, log=False)
        self.python = new_environment(session, self._env)
        self.variables = {
            "PATH": f"{Path(self.python).parent}{os.pathsep}{os.environ['PATH']}",
            "REPO": self._source.as_uri(),
            # Every environment has the same path, so each framework is compiled to bytecode only once.
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "PIP_COMPILE": "false",
        }

    def commands(self):
        """Return each distinct command of the docs that installs some of crossgrad."""
        pages = sorted(page for pattern in PAGES for page in self._source.glob(pattern))
        text = "\n".join(page.read_text(encoding="utf-8") for page in pages).replace("\\\n", "")
        found = dict.fromkeys(" ".join(arguments.split()) for arguments in COMMAND.findall(text))
        return [Command(arguments) for arguments in found if FROM_THE_CLONE_OR_ITS_URL.match(arguments)]

    def install(self, command, *, isolated_builds):
        """Run a command in a new environment, with the pip that this Python ships.

        To save time, uv first links in what the command depends on. Without `isolated_builds`, pip also finds
        its build tool there, and does not install it anew for each package.
        """
        session = self._session
        shutil.rmtree(self._env)
        new_environment(session, self._env)
        wanted = shlex.split(command.arguments.replace("$REPO", self.variables["REPO"]))
        wanted.append(f"pip=={ensurepip.version()}")
        if "torch" in command.plugins:
            wanted.append(torch_wheel(session))
        variables = self.variables
        if not isolated_builds:
            wanted.append("hatchling")
            variables = variables | {"PIP_NO_BUILD_ISOLATION": "0"}  # pip reads this as "isolation: 0"
        with session.chdir(self._source):
            # Without --no-sources, uv takes a plugin with dynamic dependencies for part of a workspace.
            uv(session, "pip", "install", "-q", "--no-sources", "-p", self.python, *wanted)
            uv(session, "pip", "uninstall", "-q", "-p", self.python, *distributions(command.plugins))
            typed = f"pip install {command.arguments}"
            session.run("sh", "-c", typed, env=variables, external=True, silent=True)


@contextlib.contextmanager
def new_clone(session):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        session.skip("this is not a git checkout")
    with tempfile.TemporaryDirectory() as folder:
        yield Clone(session, Path(folder))
