"""A function with state as a module with buffers, which the rest of the plugin knows how to handle."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from crossgrad.plugin import FunctionState, Requests

from ._arrays import is_inexact


class StatefulFunction(nn.Module):
    """Calls `function(params, state, *args)`, and in training mode keeps the new state.

    Args:
        function: The user's function.
        state: Its first state.
        weight_names: The names of its weights. None if it has no `params`, which calls then leave out.

    Attributes:
        buffer_keys: The key of each variable's buffer, by its name. A key cannot hold a dot.
    """

    def __init__(
        self, function: Callable[..., Any], state: Any, weight_names: Collection[str] | None
    ) -> None:
        super().__init__()
        self.function = function
        self._requests = Requests(function)
        self._takes_params = weight_names is not None
        self._state = FunctionState(state, "torch", weight_names or ())
        self.buffer_keys = {name: f"state_{index}" for index, name in enumerate(self._state.arrays)}
        for name, key in self.buffer_keys.items():
            self.register_buffer(key, self._state.arrays.pop(name))

    def _held(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, key) for name, key in self.buffer_keys.items()}

    def nested_state(self) -> Any:
        return self._state.tree(self._held())

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_as(self.function, *args, **kwargs)

    def call_as(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Do what `forward` does with another form of the function, such as a compiled one."""
        params, *inputs = args if self._takes_params else (None, *args)
        held = self._held()
        # It gets copies, since it may write to them, as `batch_norm` does, or keep them for its gradient.
        args = (params, self._state.tree({name: tensor.clone() for name, tensor in held.items()}), *inputs)
        result = function(*args, **self._requests.keywords(args, kwargs, self.training))
        output, new_state = self._state.split(result, is_inexact)
        if self.training:
            with torch.no_grad():
                for name, tensor in held.items():
                    tensor.copy_(new_state[name])
        return output
