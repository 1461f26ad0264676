"""A pytest plugin that the sessions with JAX load, since their tests compile thousands of small programs.

`CROSSGRAD_TEST_XLA_FLAGS` holds flags for JAX alone. TensorFlow would abort on finding them in `XLA_FLAGS`.
"""

import os
import tempfile

import pytest


def pytest_sessionstart(session):
    import jax  # only now, since it reads variables that conftest.py may set

    # Many tests compile the same programs. The folder is new, so that no run depends on an earlier one.
    folder = tempfile.TemporaryDirectory(prefix="jax-programs-")
    session.config.add_cleanup(folder.cleanup)
    jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    if flags := os.environ.get("CROSSGRAD_TEST_XLA_FLAGS"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XLA_FLAGS", flags, prepend=" ")
            jax.jit(lambda: 0)()  # JAX reads its flags once, here
