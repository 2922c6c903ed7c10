"""What modules keep through `get_extra_state` and `set_extra_state`. It can be any object."""

import base64
import copy
import io
import pickle
from collections.abc import Callable, Mapping

import torch
from torch import nn

from ..errors import OptionError
from . import listing

KEY = "_extra_state"


def holders(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have extra state, by its name in the `state_dict`."""
    plain = listing.namer(model)
    return {
        plain(f"{path}.{KEY}" if path else KEY): module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }


def objects_in(model: nn.Module) -> dict[str, object]:
    """Return the extra state that is not a tensor, and so is not among the model's weights."""
    found = ((name, module.get_extra_state()) for name, module in holders(model).items())
    return {name: state for name, state in found if state is not None and not isinstance(state, torch.Tensor)}


def copy_of(state: object) -> object:
    return copy.deepcopy(state.detach() if isinstance(state, torch.Tensor) else state)


def setter(module: nn.Module, state: object) -> Callable[[], None]:
    """Return what gives the module a copy of this state, as it is now."""
    kept = copy_of(state)
    return lambda: module.set_extra_state(copy.deepcopy(kept))


def checked_setter(name: str, module: nn.Module, state: object) -> Callable[[], None]:
    """Return a setter that has been tried, and undone."""
    put, undo = setter(module, state), setter(module, module.get_extra_state())
    try:
        put()
    except Exception as error:
        raise OptionError(f"The model refuses the source's {name!r}: {type(error).__name__}: {error}.") from error
    finally:
        undo()
    return put


def encode(states: Mapping[str, object]) -> str:
    """Return text for the metadata of a safetensors file. Only what can be read without running code is taken."""
    try:
        torch.save(dict(states), buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise OptionError(
            f"The extra state {', '.join(map(repr, states))} has objects that loading could not make without running "
            "code. Let get_extra_state() return tensors, numbers, strings and containers of those."
        ) from error
    return base64.b64encode(buffer.getvalue()).decode()


def decode(text: str) -> dict[str, object]:
    return dict(torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True))
