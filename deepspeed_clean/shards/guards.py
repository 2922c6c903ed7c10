"""Hooks that stop a model without whole weights from being run, or from being saved as empty tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from torch import nn

from .._compat import modules, partitions, pytorch
from ..errors import NoWeightsError

# `torch.save` and `deepcopy` look this method up on the instance.
_COPY = "__reduce_ex__"
_ADD_ADAPTER = "add_adapter"

_is_listing = ContextVar("is_listing", default=False)


class _Guard:
    explanation: str

    def __call__(self, module: nn.Module, *args: object) -> None:
        self.refuse()

    def refuse(self, *args: object) -> NoReturn:
        raise NoWeightsError(self.explanation)

    def attach(self, module: nn.Module) -> None:
        detach(module)
        vars(module)[_COPY] = self.refuse
        # Through the base class: a TorchScript module refuses these methods, though it runs such hooks.
        nn.Module.register_state_dict_pre_hook(module, self)
        pytorch.hook_load_state_dict(module, self)
        nn.Module.register_forward_pre_hook(module, self, prepend=True)


class _Discarded(_Guard):
    explanation = (
        "This model has no weights: they were discarded by a teardown with weights='discard', or with "
        "weights='rank0' on a rank other than 0. Build or load a new model."
    )


class _Sharded(_Guard):
    explanation = (
        "This model's weights are sharded across ranks. Call deepspeed_clean.release(model) on every rank to make "
        "it whole, or give it to a new ZeRO-3 engine (except to or from ZenFlow)."
    )

    def __call__(self, module: nn.Module, *args: object) -> None:
        params = _partitioned(module)
        served = modules.has_zero3_engine(module) or all(map(partitions.is_gathered, params))
        if not (served or _is_listing.get()) or any(map(partitions.is_transposed, params)):
            self.refuse()


class _NoAdapterCopy:
    """An `add_adapter` that refuses TRL's copy called "ref", which would fail on the empty parameters' shapes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        model: Any = self._model()
        if args[:1] == ("ref",) and any(map(partitions.is_partitioned, model.parameters())):
            raise NoWeightsError(
                "TRL copies this model's adapter for its reference, and the weights are sharded across ranks. Call "
                "deepspeed_clean.release(model) on every rank first."
            )
        return type(model).add_adapter(model, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._model(), _ADD_ADAPTER)


def _partitioned(module: nn.Module) -> list[nn.Parameter]:
    return list(filter(partitions.is_partitioned, pytorch.parameters_of([module])))


def _guard_of(module: nn.Module) -> Any:
    return getattr(vars(module).get(_COPY), "__self__", None)


def detach(module: nn.Module) -> None:
    if isinstance(vars(module).get(_ADD_ADAPTER), _NoAdapterCopy):
        del vars(module)[_ADD_ADAPTER]
    if isinstance(_guard_of(module), _Guard):
        pytorch.remove_module_hooks(module, lambda hook: isinstance(hook, _Guard))
        del vars(module)[_COPY]


@contextmanager
def listing_names() -> Iterator[None]:
    """Let a sharded model give its `state_dict` in this block, to a caller that will not take the empty values."""
    token = _is_listing.set(True)
    try:
        yield
    finally:
        _is_listing.reset(token)


def forbid_discarded(module: nn.Module) -> None:
    _Discarded().attach(module)


def is_discarded(module: nn.Module) -> bool:
    return isinstance(_guard_of(module), _Discarded)


def is_sharded(module: nn.Module) -> bool:
    return isinstance(_guard_of(module), _Sharded)


def update_sharded(module: nn.Module) -> None:
    """Guard a module if it has sharded parameters, and only then."""
    if _partitioned(module):
        _Sharded().attach(module)
    elif is_sharded(module) or _ADD_ADAPTER in vars(module):
        detach(module)
    if type(module).__module__ == "peft.peft_model" and any(map(partitions.is_partitioned, module.parameters())):
        vars(module).setdefault(_ADD_ADAPTER, _NoAdapterCopy(module))


def check_usable(model: nn.Module, *, takes_shards: bool, trains: bool) -> None:
    """Raise if a new engine would find no weights that it can train."""
    if trains and not takes_shards and modules.has_zero3_engine(model):
        raise NoWeightsError(f"This model has had a ZeRO-3 engine. {_Sharded.explanation}")
    for module in model.modules():
        unfit = not takes_shards or any(map(partitions.is_transposed, _partitioned(module)))
        if is_discarded(module) or (is_sharded(module) and unfit):
            _guard_of(module).refuse()
