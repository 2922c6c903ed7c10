"""Makes `save_pretrained` of transformers and of PEFT write a ZeRO-3 model's weights, and not its empty parameters."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .._compat import HOST
from ..distributed import DEFAULT_TIMEOUT, calls, hosts
from ..distributed.protocol import RankFailedError
from ..engine.events import apply_on_import, wrap
from ..integrations import peft_adapters
from ..shards import guards
from ..weights import whole
from ._placeholders import LazyWeight


def apply(undo: ExitStack) -> None:
    apply_on_import(undo, "transformers.modeling_utils", partial(_wrap_class, "PreTrainedModel"))
    apply_on_import(undo, "peft.peft_model", partial(_wrap_class, "PeftModel"))


def _wrap_class(name: str, undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, getattr(module, name), "save_pretrained", _save_pretrained)


def _save_pretrained(original: Callable[..., object], model: nn.Module, /, *args: object, **kwargs: object) -> object:
    if not whole.placeholders(model.parameters()) or any(map(guards.is_sharded, model.modules())):
        return original(model, *args, **kwargs)
    options: dict[str, Any] = inspect.signature(original).bind(model, *args, **kwargs).arguments | kwargs
    name, given = (
        "save_pretrained(state_dict=...)" if "state_dict" in options else "save_pretrained()",
        options.get("state_dict"),
    )
    stood_for = [each.param for each in (given or {}).values() if type(each) is LazyWeight]
    if given is not None and not stood_for:
        if hosts.rank() == 0:  # accelerate gathers for this rank alone, and gives the others None to pass.
            with calls.collective(name):
                calls.finish_alone()
        return original(model, *args, **kwargs)
    if peft_adapters.names_of(model):
        params = whole.at_rest(peft_adapters.parameters_to_save(model, options.get("save_embedding_layers", "auto")))
    else:
        params = whole.at_rest([*model.parameters(), *stood_for])
    try:
        return _save_together(name, model, params, options, partial(original, model, *args, **kwargs))
    except RankFailedError as error:
        if str(error) != calls.FINISHED:
            raise
        return None


def _save_together(
    name: str, model: nn.Module, params: list[torch.Tensor], options: dict[str, Any], save: Callable[[], object]
) -> object:
    """Gather what is to be saved first, and only for the ranks that write. From then on those run other code."""
    with whole.meeting(params, name, whole.SAVING) as call:
        if peft_adapters.runs_to_save(model) or not params:  # In the first case ZeRO-3 gathers, on every rank.
            return save()
        folder = f"{hosts.identity()} {options['save_directory']}" if options.get("is_main_process", True) else None
        is_writer = call.agreement.rank in call.agreement.agree("choose who writes", folder, _first_for_each)
        values = whole.gather(params, HOST if is_writer else None, "the gather for save_pretrained()")
        call.agreement.timeout, call.needs_last_round, call.has_changed = DEFAULT_TIMEOUT, True, True
        if not is_writer:
            return None
        with whole.lent(params, values):
            return save()


def _first_for_each(folders: dict[int, str | None]) -> list[int]:
    return list({folder: rank for rank, folder in sorted(folders.items(), reverse=True) if folder}.values())
