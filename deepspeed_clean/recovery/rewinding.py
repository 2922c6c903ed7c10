"""Taking one rank's engines back to the start of a step. Nothing here needs another rank."""

from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn
from torch.autograd.graph import Node

from .. import heap
from .._compat import autograd, coordinator, module_stack, modules, partitions, passes, pytorch, quantized
from ..distributed import DEFAULT_TIMEOUT
from ..distributed.streams import Synchronization
from ..engine import inventory
from ..engine.generators import Generators
from ..engine.view import Engine, modules_in, parameters_in
from ..errors import DeepSpeedCleanError, DestroyedError
from ..integrations import accelerate
from ..memory import parked, parking
from ..shards import edits, zero3
from .shard_edits import ShardEdits


class Start:
    """What a step can change before its update, as it was at the start. Of all tensors it copies only the buffers."""

    def __init__(self, engine: Engine, models: Sequence[nn.Module]) -> None:
        self._engine, self._first_node, self._stack = engine, autograd.next_node_number(), module_stack.models()
        self._counters, self._layout = passes.Counters(engine.raw), passes.OptimizerLayout(engine.raw)
        self._generators = Generators()
        self._modes = {module: module.training for model in dict.fromkeys(models) for module in modules_in(model)}
        self._buffers: list[tuple[dict[str, torch.Tensor | None], dict[str, torch.Tensor | None]]] = []
        self._values: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._external: dict[nn.Module, coordinator.ExternalParameters] = {}
        params = pytorch.parameters_of(self._modes) if engine.stage == 3 or len(set(models)) > 1 else ()
        self._sharded: list[torch.Tensor] = list(filter(partitions.is_partitioned, params))
        # ZeRO-3 keeps small parameters whole between steps, and scripts read them.
        self._whole = [(param, param.detach()) for param in filter(_is_whole_and_persistent, self._sharded)]
        self.edits = ShardEdits()

    def watch_edits(self) -> None:
        self.edits.watch(self._sharded)

    def copy_buffers(self) -> None:
        """Copy the buffers, apart from those that are quantized weights."""
        holders = [module for module in self._modes if pytorch.own_buffers(module)]
        weights = quantized.never_cast(quantized.layers_among(holders))
        self._buffers = [(slots, dict(slots)) for slots in map(pytorch.own_buffers, holders)]
        buffers = [each for each in pytorch.buffers_of(holders) if each not in weights and _has_values(each)]
        _make_readable(buffers)
        self._values = [(each, each.data, each.data.clone()) for each in buffers]

    def note_pass_of(self, sharded: nn.Module) -> None:
        """Call it before a ZeRO-3 model runs. A rank that comes further than others would learn more of that model."""
        if sharded not in self._external:
            self._external[sharded] = coordinator.ExternalParameters(sharded)

    def forget_gathered(self) -> None:
        """Note that the weights are about to change."""
        self._whole.clear()

    def abandon(self, sharded: Collection[int]) -> None:
        """Drop the gradients, and what the ZeRO-3 models with these numbers have gathered. It can be repeated."""
        if not self._engine.is_running:
            raise DestroyedError("The engine was ended inside its recoverable() block.")
        self._layout.restore()
        module_stack.cut_back_to(self._stack)
        for external in self._external.values():
            external.restore()
        roots = (root for root in module_stack.models() if coordinator.number_of(root) in sharded)
        for offload in set(filter(None, [self._engine.offload, *map(modules.offload_behind, roots)])):
            self.edits.rescue(parameters_in(offload.module))
            _drop_gathered(offload)
        _drop_gradients(self._engine)

    def restore(self) -> None:
        """Put back all that `abandon` has not. No collective may still be running."""
        self._counters.restore()
        self._layout.drop_new_state()
        self._generators.restore_pytorch()
        accelerate.restart_accumulation(self._engine)
        for module, is_training in self._modes.items():
            module.training = is_training
        for slots, tensors in self._buffers:
            slots.update(tensors)
        _make_readable(memory for _, memory, _ in self._values)
        for buffer, memory, values in self._values:
            if buffer.grad_fn is not None:
                buffer.detach_()
            # Host memory may be read-only. Comparing on a GPU would wait for it, and it may be stuck.
            if memory.is_cuda or not torch.equal(memory, values):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
            buffer.data = memory
        for param, whole in self._whole:
            partitions.set_gathered_copy(param, whole)
        edits.forget(param for param, _ in self._whole)

    def release_graphs(self) -> None:
        """Free the activations behind the tensors that this step has computed. It searches the heap for those."""
        numbers, seen = range(self._first_node, autograd.next_node_number()), set[Node]()
        nodes = ((tensor, autograd.node_of(tensor)) for tensor in heap.instances(torch.Tensor))
        for tensor in [tensor for tensor, node in nodes if node is not None and autograd.number_of(node) in numbers]:
            for node in autograd.nodes_made_in(numbers, tensor, seen):  # Views keep their graphs.
                autograd.empty_node(node, _refuse)
            autograd.cut_off(tensor, _refuse)


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _refuse(_: object) -> NoReturn:
    raise DeepSpeedCleanError("This tensor was computed in a step that failed. Run the forward pass again.")


def _make_readable(tensors: Iterable[torch.Tensor]) -> None:
    """Read those that are asleep in a file into host memory, where the GPU can copy them."""
    if not parked.are_all_readable():
        parking.make_readable(tensor.untyped_storage() for tensor in tensors)


def _has_values(buffer: torch.Tensor) -> bool:
    return pytorch.is_ordinary(buffer) and not (buffer.is_meta or nn.parameter.is_lazy(buffer))


def _is_whole_and_persistent(param: torch.Tensor) -> bool:
    return partitions.is_gathered(param) and partitions.is_persistent(param)


def _drop_gathered(offload: DeepSpeedZeRoOffload) -> None:
    """Drop every gathered copy, since a dummy may have filled a part of it."""
    coordinator.abandon_pass(offload)
    module_stack.end_forward(offload.module)
    params = list(filter(partitions.is_partitioned, parameters_in(offload.module)))
    for param in params:
        partitions.forget_users(param)
        if param.is_cuda and not parked.is_parked(param):  # It was gathered on another stream.
            param.data.record_stream(torch.cuda.current_stream())
        partitions.drop_gathered_copy(param)
        partitions.drop_secondary_shard(param)
    edits.forget(params)


def _drop_gradients(engine: Engine) -> None:
    engine.bookkeeping.is_in_backward, engine.bookkeeping.frozen_in_backward = False, None
    inventory.make_readable(engine.model, [engine], ["gradients", "other"])  # Some are zeroed.
    passes.abandon(engine.raw)
    for param in parameters_in(engine.model):  # Also those that the optimizer does not have.
        param.grad = None
    autograd.drop_queued_gradients()


def abandon_in_step(engine: Engine) -> None:
    """Abandon a pass that has stopped at the same point on every rank."""
    if (offload := engine.offload) is not None:
        zero3.finish_prefetches(engine.params, modules_in(engine.model), DEFAULT_TIMEOUT)
        edits.write_back(engine.params)
    Synchronization().ends_within(DEFAULT_TIMEOUT)
    if offload is not None:
        _drop_gathered(offload)
    _drop_gradients(engine)
