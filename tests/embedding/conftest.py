import pytest


@pytest.fixture
def jax_in_float64(has):
    """The setting is global, because a guest may run on another thread."""
    if not has("jax"):
        yield
        return
    import jax

    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
