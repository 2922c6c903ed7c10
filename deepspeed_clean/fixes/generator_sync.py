"""Has TRL gather a ZeRO-3 PEFT model layer by layer when it hands the weights to vLLM, and not all at once."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import nn

from .._compat import partitions, pytorch
from ..engine.events import apply_on_import, wrap
from ..integrations import peft_merging, trl


def apply(undo: ExitStack) -> None:
    apply_on_import(undo, trl.GENERATION_MODULE, _wrap)


def _wrap(undo: ExitStack, module: ModuleType) -> None:
    if trl.LISTS_WEIGHTS in vars(module.VLLMGeneration):
        wrap(undo, module.VLLMGeneration, trl.LISTS_WEIGHTS, _list_weights)


def _list_weights(original: Callable[..., object], generation: Any) -> object:
    """Let TRL name and merge the weights as ever, on a model that gathers each one when it is asked for it."""
    model = generation.model
    if peft_merging.base_model_of(model) is model or not any(map(partitions.is_partitioned, model.parameters())):
        return original(generation)
    stand_in = copy.copy(generation)
    stand_in.model = pytorch.with_methods(
        model, parameters=model.parameters, named_parameters=partial(_gathered, model)
    )
    trl.set_gather(stand_in, SimpleNamespace(is_fsdp=False, gather_params=lambda _: contextlib.nullcontext()))
    return original(stand_in)


def _gathered(model: Any) -> Iterator[tuple[str, nn.Parameter]]:
    merged_from = peft_merging.inputs_by_weight(model)
    for name, param in model.named_parameters():
        with GatheredParameters(merged_from.get(param, [param]), enabled=model.prefix not in name):
            yield name, param
