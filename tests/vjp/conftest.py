import pytest
from support.vjp_plugins import installed

STYLES = [(name, style) for name in ("autograd", "torch", "jax") for style in ("pullback", "replay")]
STYLES.append(("torch", "tape"))
# torch.func refuses a function that writes to an array which it does not differentiate.
STYLES_WITH_WRITES = [(name, style) for name, style in STYLES if name != "torch" or style == "tape"]


def plugin_fixture(styles):
    params = [pytest.param(each, id="-".join(each), marks=pytest.mark.needs(each[0])) for each in styles]

    @pytest.fixture(params=params)
    def fixture(request):
        with installed(*request.param) as plugin:
            yield plugin

    return fixture


plugin = plugin_fixture(STYLES)
plugin_with_writes = plugin_fixture(STYLES_WITH_WRITES)
