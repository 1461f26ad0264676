"""Keras as a host. The layer is loaded on first use, since most programs embed nothing."""

from typing import TYPE_CHECKING, Any

from crossgrad.plugin import hookimpl

from .._backend import HOOKS, NAME

if TYPE_CHECKING:
    from crossgrad.embedding import Guest


@hookimpl
def embed(guest: "Guest") -> Any:
    if NAME == "tensorflow":  # that plugin's layer is a Keras layer already
        return HOOKS.embed(guest.in_host(NAME))
    from .layer import Embedded

    return Embedded(guest)
