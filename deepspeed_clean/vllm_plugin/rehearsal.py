"""Running a vLLM model's `load_weights` on tensors without values, to see which elements would arrive in it.

vLLM passes over names that a model has no use for, and cuts a tensor that is too large, both without a word.
"""

import contextlib
import inspect
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_DEFERRING_LOADER = "online_process_loader"


def load(model: Any, stand_ins: Mapping[str, torch.Tensor]) -> tuple[Counter[str], Collection[str] | None]:
    """Return how many elements of each tensor the model takes, and which of its parameters it reports as loaded.

    The model must be ready for a layerwise reload. Nothing is written to a tensor that has values.
    """
    own = [*model.parameters(), *model.buffers()]
    for tensor in own:
        if hasattr(tensor, "weight_loader"):  # Or each layer would be built, once it seemed complete.
            tensor.weight_loader = inspect.unwrap(tensor.weight_loader, stop=lambda f: f.__name__ != _DEFERRING_LOADER)
    with _Tracing(stand_ins, own) as tracing:
        loaded = model.load_weights(iter(stand_ins.items()))
    return tracing.taken, loaded


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep vLLM from warning, for each layer, that the rehearsal has not loaded it."""
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        yield
    finally:
        logger.setLevel(level)


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Tracing(TorchDispatchMode):
    """Follows each stand-in through views and operators, until it is written into one of the model's tensors."""

    def __init__(self, stand_ins: Mapping[str, torch.Tensor], own: Collection[nn.Parameter]) -> None:
        super().__init__()
        self._origins = {_key(tensor): {name} for name, tensor in stand_ins.items()}
        self._own, self.taken = set(map(_key, own)), Counter[str]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = [
            each
            for each in _pytree.tree_leaves((args, kwargs))
            if torch.is_tensor(each) and _key(each) in self._origins
        ]
        names = set[str]().union(*(self._origins[_key(each)] for each in sources))
        if sources and operator is torch.ops.aten._local_scalar_dense.default:  # `item()`
            self.taken.update(names)
            return 0
        if operator._schema.is_mutable and torch.is_tensor(args[0]) and _key(args[0]) in self._own:
            for each in sources:
                self.taken.update(dict.fromkeys(self._origins[_key(each)], each.numel()))
            return operator(*args, **kwargs) if args[0].is_meta else args[0]
        result = operator(
            *args, **(kwargs | {"device": torch.device("meta")} if sources and "device" in kwargs else kwargs)
        )
        for each in filter(torch.is_tensor, _pytree.tree_leaves(result) if names else ()):
            self._origins.setdefault(_key(each), set()).update(names)
        return result
