"""Makes `save_pretrained` of transformers and of PEFT write a ZeRO-3 model's weights, and not its empty parameters."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType

import torch
from torch import nn

from .._compat import HOST
from ..distributed import DEFAULT_TIMEOUT, hosts
from ..engine.events import apply_on_import, wrap
from ..integrations import peft_adapters
from ..shards import guards
from ..weights import whole
from ._placeholders import LazyWeight

_CALL = "save_pretrained()"


def apply(undo: ExitStack) -> None:
    apply_on_import(undo, "transformers.modeling_utils", partial(_wrap_class, "PreTrainedModel"))
    apply_on_import(undo, "peft.peft_model", partial(_wrap_class, "PeftModel"))


def _wrap_class(name: str, undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, getattr(module, name), "save_pretrained", _save_pretrained)


def _save_pretrained(original: Callable[..., object], model: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Gather what is to be saved first, and only for the ranks that write. From then on those run other code."""
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments | kwargs
    if not (params := _to_gather(model, options)):
        return original(model, *args, **kwargs)
    with whole.meeting(params, _CALL, whole.SAVING) as call:
        if peft_adapters.runs_to_save(model):  # ZeRO-3 gathers for that, on every rank.
            return original(model, *args, **kwargs)
        folder = f"{hosts.identity()} {options['save_directory']}" if options.get("is_main_process", True) else None
        is_writer = call.agreement.rank in call.agreement.agree("choose who writes", folder, _first_for_each)
        values = whole.gather(params, HOST if is_writer else None, _CALL)
        call.agreement.timeout, call.needs_last_round, call.has_changed = DEFAULT_TIMEOUT, True, True
        if not is_writer:
            return None
        with whole.lent(params, values):
            return original(model, *args, **kwargs)


def _to_gather(model: nn.Module, options: dict[str, object]) -> list[torch.Tensor]:
    if not whole.placeholders(model.parameters()) or any(map(guards.is_sharded, model.modules())):
        return []
    given = options.get("state_dict")
    stood_for = [each.param for each in given.values() if type(each) is LazyWeight] if isinstance(given, dict) else []
    if given is not None and not stood_for:  # The caller has gathered, perhaps for this rank alone.
        return []
    if peft_adapters.names_of(model):
        return whole.at_rest(peft_adapters.parameters_to_save(model, options.get("save_embedding_layers", "auto")))
    return whole.at_rest([*model.parameters(), *stood_for])


def _first_for_each(folders: dict[int, str | None]) -> list[int]:
    return list({folder: rank for rank, folder in sorted(folders.items(), reverse=True) if folder}.values())
