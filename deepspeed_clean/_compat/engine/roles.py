"""What each of DeepSpeed's attributes is for."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...reports import ROLES, Role
from . import anatomy
from .optimizers import MASTER_NAMES

# The first that matches counts. Patterns, not names, so that a renamed or new buffer usually lands right.
_PATTERNS: tuple[tuple[str, Role], ...] = (
    ("|".join(f"^{name}$" for name in (*MASTER_NAMES, "param_groups")), "master_weights"),
    ("^state$", "optimizer_state"),
    ("ipg|bucket", "buckets"),
    ("buffer.*offload|offload.*buffer|swapper|pin(ned)?_.*buffer", "offload_buffers"),
    ("grad(?!_norm)", "gradients"),
    ("^lp_param_buffer|flat_cpu_memory|(bit16|bf16|fp16)_.*groups", "weights"),
)


@functools.cache
def of_attribute(name: str) -> Role:
    return next((role for pattern, role in _PATTERNS if re.search(pattern, name)), "other")


def attributes(parts: Mapping[str, Any]) -> list[tuple[Role, str, Any]]:
    """Role, path and value of what the parts own. Several lead to the same memory, so the telling ones come first."""
    found = [
        (of_attribute(name), f"{path}.{name}", value)
        for path, part in parts.items()
        for name, value in vars(part).items()
        if name not in anatomy.BORROWED
    ]
    return sorted(found, key=lambda entry: ROLES.index(entry[0]))


def masters(engine: Any) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """Each tensor of master weights, with the parameters whose group it belongs to."""
    wrapper = anatomy.wrapper_of(engine)
    tensors: list[Any] = next((wrapper[name] for name in MASTER_NAMES if wrapper.get(name)), [])
    for master, params in zip(tensors, anatomy.trained_groups(engine), strict=False):
        if isinstance(master, list):
            yield from ((copy, [param]) for copy, param in zip(master, params, strict=False))
        else:
            yield master, params


def optimizer_state(engine: Any) -> Iterator[tuple[Any, str, torch.Tensor]]:
    """Each tensor of optimizer state, after the tensor that it is the state of and its name."""
    for part in anatomy.parts_of(engine).values():
        if isinstance(part, torch.optim.Optimizer):
            for key, entry in (vars(part).get("state") or {}).items():
                if isinstance(entry, dict):
                    yield from ((key, str(name), value) for name, value in entry.items() if torch.is_tensor(value))
