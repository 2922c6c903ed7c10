"""Frees a layer's gathered weights after its forward pass, also where autograd has saved a view of them.

ZeRO-3 empties the parameter, and fills it again for the backward pass. A view, such as one expert's matrix or the
transpose that `F.linear` saves, would keep the first copy until then. So it is made again from the second.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils import _pytree

from .._compat import accelerator, autograd, coordinator, partitions, process, pytorch, references
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall
from ..engine.view import Engine, State
from ..weights import whole


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        _hook(engine)
    CONSTRUCTION.observe(undo, _around_construction)
    undo.callback(_unhook_all)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    yield
    _hook(call.engine)


def _hook(engine: Engine) -> None:
    for module in engine.model.modules() if engine.stage == 3 else ():
        pytorch.remove_module_hooks(module, _is_ours)
        # ZeRO-3's own `F.linear` saves the parameter itself, as these other layers do.
        if type(module) in (nn.Embedding, nn.LayerNorm) or (
            type(module) is nn.Linear and process.is_linear_replaced()
        ):
            continue
        if params := list(filter(_is_gathered_anew, coordinator.fetched_for(module))):
            layer = _Layer(params)
            nn.Module.register_forward_pre_hook(module, layer.before, prepend=True)
            nn.Module.register_forward_hook(module, layer.after, prepend=True)


def _unhook_all() -> None:
    for engine in registry.find():
        for module in engine.model.modules():
            pytorch.remove_module_hooks(module, _is_ours)


def _is_ours(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Layer)


def _is_gathered_anew(param: nn.Parameter) -> bool:
    """Return whether each pass makes its own, exact copy. With one rank and no offload, the shard is the whole."""
    if (
        not partitions.is_partitioned(param)
        or partitions.is_persistent(param)
        or partitions.is_gathered_inexactly(param)
    ):
        return False
    stored = partitions.shard(param)
    return stored.numel() != partitions.whole_shape(param).numel() or stored.device != accelerator.device()


class _View(NamedTuple):
    param: torch.Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def unpack(self) -> torch.Tensor:
        if whole.at_rest([self.param]):  # The gradient has not come through the layer's outputs.
            partitions.gather_now(self.param)
        values = self.param.detach()
        return values.as_strided(self.shape, self.strides, int(values.storage_offset()) + self.offset)


class _Layer:
    def __init__(self, params: list[nn.Parameter]) -> None:
        self._params, self._first_node = params, 0

    def before(self, module: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling():
            self._first_node = autograd.next_node_number()

    def after(self, module: nn.Module, inputs: object, outputs: object) -> None:
        if torch.compiler.is_compiling() or not (numbers := range(self._first_node, autograd.next_node_number())):
            return
        params = [
            p for p in self._params if partitions.is_partitioned(p) and partitions.is_gathered(p) and p.is_contiguous()
        ]
        for param in params:
            partitions.note_gathered_copy(param)
        seen: set[Node] = set()
        for output in (
            [outputs] if isinstance(outputs, torch.Tensor) else filter(torch.is_tensor, _pytree.tree_leaves(outputs))
        ):
            for node in autograd.nodes_made_in(numbers, output, seen):
                for saved, tensor in references.plainly_saved_by(node):
                    if (view := _view_among(params, tensor)) is not None:
                        saved.register_hooks(lambda _, view=view: view, _View.unpack)


def _view_among(params: list[nn.Parameter], tensor: torch.Tensor) -> _View | None:
    for param in params if not isinstance(tensor, nn.Parameter) and pytorch.is_ordinary(tensor) else ():
        start = tensor.data_ptr() - param.data_ptr()
        if 0 <= start < param.nbytes and tensor.dtype == param.dtype and tensor.device == param.device:
            return _View(param, tensor.shape, tensor.stride(), start // param.element_size())
    return None
