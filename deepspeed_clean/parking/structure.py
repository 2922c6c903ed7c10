"""Which layers and parameters a model is made of. A restore changes values, so it needs the same ones."""

import weakref
from typing import Any

from torch import nn

from .._compat import anatomy, partitions


class Structure:
    """It keeps no parameter alive."""

    def __init__(self, engine: Any) -> None:
        self._parts = {name: (weakref.ref(part), _kind_of(part)) for name, part in _parts_of(engine).items()}

    def first_change(self, engine: Any) -> str | None:
        parts = _parts_of(engine)
        for name, (reference, kind) in self._parts.items():
            if name not in parts:
                return f"{name!r} has been removed"
            if parts[name] is not reference():
                return f"{name!r} has been replaced"
            if _kind_of(parts[name]) != kind:
                return f"{name!r} has been sharded, or has changed its class"
        return next((f"{name!r} has been added" for name in parts if name not in self._parts), None)


def _parts_of(engine: Any) -> dict[str, nn.Module | nn.Parameter]:
    model = anatomy.model_of(engine)
    assert model is not None
    parts = dict([*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)])
    inside = set(model.parameters())
    outside = (param for param in anatomy.parameters_of(engine) if param not in inside)
    return parts | {f"parameter {number} outside the model": param for number, param in enumerate(outside)}


def _kind_of(part: nn.Module | nn.Parameter) -> tuple[type, bool]:
    return type(part), isinstance(part, nn.Parameter) and partitions.is_partitioned(part)
