"""One worker's side of an update. Like vLLM's own senders, it loads through vLLM's layerwise reload."""

import math
import mmap
import os
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from . import rehearsal

Entry = Sequence[Any]  # A name, a dtype and a shape. In a bucket, the offset in the shared memory follows.

_STATE = "_deepspeed_clean_receiver"


def handle(worker: Any, action: str, args: Sequence[object]) -> dict[str, Any]:
    """Run a method of the worker's `Receiver`. An error is returned, because some of vLLM's executors die of one."""
    receiver = vars(worker).setdefault(_STATE, Receiver())
    try:
        with set_current_vllm_config(worker.vllm_config), torch.no_grad():
            return {"result": getattr(receiver, action)(worker, *args)}
    except Exception as error:  # noqa: BLE001 - the sender raises it
        return {"error": "".join(traceback.format_exception_only(error)).strip()}


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype


class Receiver:
    def __init__(self) -> None:
        self._is_loading = False
        self._shared: torch.Tensor | None = None
        self._kernels: dict[Any, object] = {}

    def check(self, worker: Any, entries: list[Entry]) -> dict[str, Any]:
        """Return what the model would do with these tensors. It changes no weight."""
        self.finish(worker)
        config, model = worker.vllm_config, worker.get_model()
        wanted = {name.replace(".base_layer.", ".") for name, _ in model.named_parameters()}
        stand_ins = {name: torch.empty(shape, dtype=_dtype(dtype), device="meta") for name, dtype, shape in entries}
        with rehearsal.quietly():
            initialize_layerwise_reload(model)
            try:
                taken, loaded = rehearsal.load(model, stand_ins)
            finally:
                finalize_layerwise_reload(model, config.model_config)
        is_complete = loaded is None or config.model_config.quantization is not None  # As vLLM's own loader has it.
        return {
            "rank": worker.rank,
            "ranks": config.parallel_config.world_size,
            "taken": [taken[name] for name in stand_ins],
            "lacking": []
            if is_complete
            else sorted(wanted.difference(name.replace(".base_layer.", ".") for name in loaded or ())),
        }

    def start(self, worker: Any, path: str | None, label: str) -> None:
        """`path` leads to memory that the sender shares. Without one, it is in this process."""
        self.finish(worker)  # After an update that was cut short.
        if path is not None:
            if not (os.path.islink(path) and label in os.readlink(path)):
                raise OSError(
                    "This worker cannot see the sender's memory. It must run on the same host, as the same user."
                )
            with open(path, "r+b") as file:
                self._shared = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        self._is_loading = True
        initialize_layerwise_reload(worker.get_model())
        # On a CPU, vLLM packs the experts' weights only while it builds their kernel. So it must build that again.
        for layer in worker.get_model().modules() if worker.device.type == "cpu" else ():
            method: Any = getattr(layer, "quant_method", None)
            if getattr(method, "moe_kernel", None) is not None:
                self._kernels[method], method.moe_kernel = method.moe_kernel, None

    def load(self, worker: Any, pairs: list[tuple[str, torch.Tensor]]) -> int:
        """Return how many of the tensors the model has read."""
        rest = iter(pairs)
        worker.get_model().load_weights((name, tensor.to(worker.device)) for name, tensor in rest)
        return len(pairs) - len(list(rest))

    def load_shared(self, worker: Any, entries: list[Entry]) -> int:
        assert self._shared is not None
        pairs = []
        for name, kind, shape, offset in entries:
            dtype = _dtype(kind)
            values = self._shared[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            pairs.append((name, values.to(worker.device, copy=True)))  # vLLM keeps it until its layer is complete.
        return self.load(worker, pairs)

    def finish(self, worker: Any) -> None:
        self._shared = None
        if self._is_loading:
            self._is_loading = False
            finalize_layerwise_reload(worker.get_model(), worker.vllm_config.model_config)
            while self._kernels:
                method, earlier = self._kernels.popitem()
                method.moe_kernel = method.moe_kernel or earlier
            for name in ("reset_lora_state", "reset_encoder_cache", "reset_mm_cache"):  # As its `reload_weights` does.
                getattr(worker.model_runner, name)()
