"""Lets `AveragedModel`, and Lightning's `WeightAveraging` with it, follow a ZeRO-3 model."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from .._compat import partitions, pytorch
from ..engine.events import apply_on_import, wrap
from ..weights import whole

_CALL = "AveragedModel.update_parameters()"
_AVERAGE = "averaged_state_dict"


def apply(undo: ExitStack) -> None:
    wrap(undo, AveragedModel, "update_parameters", _update)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        apply_on_import(undo, f"{package}.callbacks.weight_averaging", _wrap_callback)


def _update(original: Callable[..., None], average: Any, /, model: nn.Module) -> None:
    """Update a bucket of weights at a time, and last the buffers, in a call that also counts the update."""
    if not any(map(partitions.is_partitioned, model.parameters())):
        original(average, model)
        return
    for targets, sources in whole.in_buckets(average.module.parameters(), model.parameters()):
        resting = whole.at_rest(sources)
        values = dict(zip(resting, whole.gather(resting, targets[0].device, _CALL), strict=True))
        # The average was often copied before DeepSpeed cast the model to 16 bits.
        cast = [
            values.get(source, source).detach().to(target) for target, source in zip(targets, sources, strict=True)
        ]
        with whole.editing(targets, _CALL):  # An average that is a part of the model is sharded too.
            original(_stand_in(average, nn.ParameterList(targets), average.n_averaged.clone()), nn.ParameterList(cast))
    original(_stand_in(average, _holder_of(average.module.buffers()), average.n_averaged), _holder_of(model.buffers()))


def _stand_in(average: Any, module: nn.Module, count: torch.Tensor) -> object:
    return pytorch.with_contents(average, {"module": module}, {"n_averaged": count})


def _holder_of(buffers: Iterable[torch.Tensor]) -> nn.Module:
    holder = nn.Module()
    holder.register_parameter("none", nn.Parameter(torch.empty(0)))  # PyTorch refuses to average no tensor at all.
    for index, buffer in enumerate(buffers):
        holder.register_buffer(str(index), buffer)
    return holder


def _wrap_callback(undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, module.WeightAveraging, "on_save_checkpoint", _on_save)
    wrap(undo, module.WeightAveraging, "on_load_checkpoint", _on_load)


def _on_save(
    original: Callable[..., None], callback: object, /, trainer: Any, pl_module: object, checkpoint: Any
) -> None:
    """Keep the average under a second key. Lightning's DeepSpeed strategy drops `state_dict`, where it is put."""
    original(callback, trainer, pl_module, checkpoint)
    if "averaging_state" in checkpoint and hasattr(trainer.strategy, "deepspeed_engine"):
        checkpoint[_AVERAGE] = checkpoint["state_dict"]


def _on_load(
    original: Callable[..., None], callback: object, /, trainer: Any, pl_module: object, checkpoint: Any
) -> None:
    average = {"state_dict": checkpoint[_AVERAGE]} if _AVERAGE in checkpoint else {}
    original(callback, trainer, pl_module, checkpoint | average)
