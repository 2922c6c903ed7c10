"""Hooks that stop a model without whole weights from being run, or from being saved as empty tensors."""

from typing import Any, NoReturn

from torch import nn

from .._compat import modules, partitions, pytorch
from ..errors import NoWeightsError


class _Guard:
    explanation: str

    def __call__(self, module: nn.Module, *args: Any) -> None:
        raise NoWeightsError(self.explanation)

    def __reduce__(self) -> NoReturn:
        """Reached by `torch.save(model)` and `deepcopy`, which copy a module's hooks."""
        raise NoWeightsError(self.explanation)

    def attach(self, module: nn.Module) -> None:
        pytorch.remove_module_hooks(module, lambda hook: isinstance(hook, _Guard))
        module.register_state_dict_pre_hook(self)
        module.register_load_state_dict_pre_hook(self)
        module.register_forward_pre_hook(self, prepend=True)


class _Discarded(_Guard):
    explanation = (
        "This model has no weights: they were discarded by a teardown with weights='discard', or with "
        "weights='rank0' on a rank other than 0. Build or load a new model."
    )


class _Sharded(_Guard):
    explanation = (
        "This model's weights are sharded across ranks. Call deepspeed_clean.release(model) on every rank to make "
        "it whole, or give it to a new ZeRO-3 engine."
    )

    def __call__(self, module: nn.Module, *args: Any) -> None:
        if not modules.has_zero3_engine(module) and not all(map(partitions.is_gathered, _partitioned(module))):
            super().__call__(module)


def _partitioned(module: nn.Module) -> list[nn.Parameter]:
    return list(filter(partitions.is_partitioned, module.parameters(recurse=False)))


def forbid_discarded(module: nn.Module) -> None:
    _Discarded().attach(module)


def is_discarded(module: nn.Module) -> bool:
    return any(isinstance(hook, _Discarded) for hook in pytorch.forward_pre_hooks(module))


def check_usable(model: nn.Module, *, zero3: bool) -> None:
    """Raise if a new engine would find no weights to train."""
    for hook in (hook for module in model.modules() for hook in pytorch.forward_pre_hooks(module)):
        if isinstance(hook, _Discarded) or (isinstance(hook, _Sharded) and not zero3):
            raise NoWeightsError(hook.explanation)


def update_sharded(module: nn.Module) -> None:
    """Guard a module if it has sharded parameters, and only then."""
    if _partitioned(module):
        _Sharded().attach(module)
    elif any(isinstance(hook, _Sharded) for hook in pytorch.forward_pre_hooks(module)):
        pytorch.remove_module_hooks(module, lambda hook: isinstance(hook, _Sharded))
