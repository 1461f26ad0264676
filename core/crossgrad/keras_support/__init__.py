"""What the plugins that run Keras 3 have in common, so that names and files agree on every back end.

Nothing here imports Keras. A plugin passes the `keras` module to each function that needs it.
"""

from ._building import build_for_width
from ._compat import (
    BOOKKEEPING,
    HOLDERS_OF_SETTINGS,
    LEADS_TO_PARTS,
    LOST_MASK,
    forget_compiled_functions,
    has_been_called,
    never_has_weights,
    was_made_without_seed,
)
from ._copying import Copier, HostOfGuest, is_a
from ._files import read_weights
from ._host import (
    guest_for_config,
    is_called_from,
    layer_config,
    load_guests_variables,
    load_variables,
    output_shape,
    plain,
    save_variables,
    variable_name,
)
from ._interception import intercepting
from ._lookup import private_attribute, require_attributes
from ._optimizer import build_optimizer, loss_scaler_refusal, restore_optimizer
from ._parts import ModelParts
from ._precision import mixed_policies
from ._resize import Edges
from ._saving import write_weights
from ._scopes import global_seed_generator, outside_callers_scopes, scope_names
from ._seeds import first_alike, seed_at

__all__ = [
    "BOOKKEEPING",
    "HOLDERS_OF_SETTINGS",
    "LEADS_TO_PARTS",
    "LOST_MASK",
    "Copier",
    "Edges",
    "HostOfGuest",
    "ModelParts",
    "build_for_width",
    "build_optimizer",
    "first_alike",
    "forget_compiled_functions",
    "global_seed_generator",
    "guest_for_config",
    "has_been_called",
    "intercepting",
    "is_a",
    "is_called_from",
    "layer_config",
    "load_guests_variables",
    "load_variables",
    "loss_scaler_refusal",
    "mixed_policies",
    "never_has_weights",
    "output_shape",
    "outside_callers_scopes",
    "plain",
    "private_attribute",
    "read_weights",
    "require_attributes",
    "restore_optimizer",
    "save_variables",
    "scope_names",
    "seed_at",
    "variable_name",
    "was_made_without_seed",
    "write_weights",
]
