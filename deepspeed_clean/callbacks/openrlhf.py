"""What `deepspeed_clean.openrlhf.install()` puts in place of OpenRLHF's offload, and of its gather for vLLM."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine

from ..distributed import DEFAULT_TIMEOUT, hosts
from ..engine.events import wrap
from ..engine.operation import operation
from ..sleeping import sleep, wake
from ..weights import iter_weights
from ..weights.streaming import ParamMeta

OFFLOAD, RELOAD = "offload_deepspeed_states", "reload_deepspeed_states"


def replace_offload(module: ModuleType) -> None:
    """Replace the two functions where they are defined, or in a module that has imported them by name."""
    wrap(ExitStack(), module, OFFLOAD, _offload)
    wrap(ExitStack(), module, RELOAD, _reload)


def replace_gather(module: ModuleType) -> None:
    wrap(ExitStack(), module.ActorPPOTrainer, "broadcast_to_vllm", _broadcast)


def _has_adam_on_host(engine: DeepSpeedEngine) -> bool:
    return getattr(engine.zero_offload_optimizer(), "device", None) == "cpu"


def _offload(_: object, model: DeepSpeedEngine, *args: object, **kwargs: object) -> None:
    """OpenRLHF runs forward passes and sends the weights meanwhile, so those stay."""
    if not _has_adam_on_host(model):
        model.empty_partition_cache()
        _on_every_rank(OFFLOAD, lambda: sleep(model, keep="weights"))


def _reload(_: object, model: DeepSpeedEngine, *args: object, **kwargs: object) -> None:
    if not _has_adam_on_host(model):
        _on_every_rank(RELOAD, lambda: wake(model))


def _on_every_rank(name: str, action: Callable[[], object]) -> None:
    """Stand for OpenRLHF's barrier. No rank waits here for one that has failed."""
    with operation(f"{name}()", DEFAULT_TIMEOUT) as call:
        action()
        call.include(hosts.all_ranks()).agree("finish")


class _Streamed:
    """Stands for a parameter. OpenRLHF reads each one's `data` once, and in order."""

    requires_grad = True

    def __init__(self, meta: ParamMeta, values: Iterator[torch.Tensor]) -> None:
        self.dtype, self.shape, self._values = meta.dtype, torch.Size(meta.shape), values

    @property
    def data(self) -> torch.Tensor:
        return next(self._values)


def _broadcast(original: Callable[..., object], trainer: Any) -> None:
    """Let OpenRLHF send, by whichever way it has been set to, from a model that seems whole."""
    engine = trainer.actor.model
    dtype, only = engine.get_data_types()[0], "trainable" if getattr(trainer.actor, "is_vlm", False) else None
    options: dict[str, Any] = {"dtype": dtype, "merge_adapters": True, "checkpoint_names": True}
    # Its workers take only the model's dtype, so masks and counters stay out.
    names = [each.name for each in iter_weights(engine, only=only, **options).metadata() if each.dtype == dtype]
    stream = iter_weights(engine, only=names, **options)
    with closing(tensor for _, tensor in stream) as values:
        params = [(each.name, _Streamed(each, values)) for each in stream.metadata()]
        if dist.get_rank() and not trainer.use_cuda_ipc:  # This rank only gives its shards.
            deque(values, maxlen=0)
            params.clear()
        stand_in, args = copy.copy(trainer), copy.copy(trainer.strategy.args)
        args.ds = SimpleNamespace(zero_stage=0, tensor_parallel_size=1)
        stand_in.strategy = SimpleNamespace(args=args)
        stand_in.actor = SimpleNamespace(model=SimpleNamespace(module=SimpleNamespace(named_parameters=params.copy)))
        original(stand_in)
        deque(values, maxlen=0)
