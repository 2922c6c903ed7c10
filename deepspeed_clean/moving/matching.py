"""Which of a model's weights each name in a source means, and whether its tensor fits."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._compat import partitions
from ..errors import OptionError
from ..integrations import peft_adapters, peft_merging, pretrained
from ..weights import listing
from ..weights.listing import Weight

_WRAPPER = re.compile(r"^(module|_forward_module)\.")
_NAMES_SHOWN = 5


class Unmatched(NamedTuple):
    """As `load_state_dict` returns it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Matcher:
    def __init__(self, model: Any, weights: Sequence[Weight]) -> None:
        self._model, self._base, self._weights = model, peft_merging.base_model_of(model), weights
        self._own = {name: weight for weight in weights for name in weight.names}
        self._in_adapter: dict[str, Weight] = {}
        self._in_base = self._own
        if adapter := peft_adapters.active(model):
            by_tensor = {id(weight.tensor): weight for weight in weights}
            saved = peft_adapters.saved_weights(model, adapter, weights, embeddings=False)
            self._in_adapter = {weight.name: by_tensor[id(weight.tensor)] for weight in saved}
            self._in_base = {peft_adapters.base_name(name): weight for name, weight in self._own.items()}
        self._buffers = {listing.without_silent_wrappers(name) for name, _ in self._base.named_buffers()}
        self._found: set[Weight] = set()
        self._unknown: list[str] = []
        self._is_adapter = False

    def match(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, Weight, torch.Tensor]]:
        """Each tensor must be used before the next is taken: the source may be filling one buffer again and again."""
        others: dict[str, torch.Tensor] = {}
        for name, tensor in pairs:
            if weight := self._lookup(name):
                yield name, weight, self._checked(name, weight, tensor)
            else:
                others[name] = pretrained.kept_for_conversion(self._base, tensor)
        for name, tensor in pretrained.converted(self._base, others, self._in_base):
            if weight := self._lookup(name):
                yield name, weight, self._checked(name, weight, tensor)
            elif not pretrained.may_be_unknown(self._base, name) and self._buffers.isdisjoint(self._spellings(name)):
                self._unknown.append(name)

    def _spellings(self, name: str) -> list[str]:
        names = [listing.without_silent_wrappers(name)]
        while _WRAPPER.match(names[-1]):
            names.append(_WRAPPER.sub("", names[-1]))
        return [*names, peft_adapters.unprefixed(self._model, names[-1]), *pretrained.spellings(self._base, names[-1])]

    def _lookup(self, name: str) -> Weight | None:
        for spelling in self._spellings(name):
            if spelling not in self._own and spelling in self._in_adapter:
                self._is_adapter = True
            if weight := self._own.get(spelling) or self._in_adapter.get(spelling) or self._in_base.get(spelling):
                self._found.add(weight)
                return weight
        return None

    def _checked(self, name: str, weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
        problem = None
        if tensor.is_meta or tensor.layout != torch.strided:
            problem = "has no values that can be copied"
        elif weight.is_packed and weight.kind == "derived":
            return tensor  # Its layer checks it.
        elif tensor.shape != weight.shape:
            problem = f"has the shape {tuple(tensor.shape)}, and the model's is {tuple(weight.shape)}"
            if not tensor.numel() or partitions.is_partitioned(tensor):
                problem += ". It is a ZeRO-3 placeholder; take weights out with iter_weights or save_weights"
        elif tensor.dtype != weight.dtype and not _can_cast(tensor.dtype, weight):
            problem = f"is {tensor.dtype}, and the model's is {weight.dtype}"
        if problem:
            hint = ". A quantized layer takes only weights that were quantized in the same way" * weight.is_packed
            raise OptionError(f"{name!r} in the source {problem}{hint}.")
        return tensor

    def unmatched(self, strict: bool) -> Unmatched:
        """A saved adapter need not have the base model's weights."""
        adapter = dict.fromkeys(self._in_adapter.values())
        wanted = adapter if self._is_adapter or (adapter and self._found <= adapter.keys()) else self._weights
        missing = [
            w.name for w in wanted if w not in self._found and not pretrained.may_be_missing(self._base, w.name)
        ]
        if not self._found or (strict and (missing or self._unknown)):
            lists = {"The source lacks": missing, "The model lacks": self._unknown}
            problems = " ".join(f"{title} {_some(names)}." for title, names in lists.items() if names)
            raise OptionError(problems + " To load the others, pass strict=False." * bool(self._found))
        return Unmatched(missing, self._unknown)


def _can_cast(dtype: torch.dtype, weight: Weight) -> bool:
    """Integers and 8-bit floats in place of a float weight are quantized, and mean nothing without their scales."""
    if weight.can_cast:
        return dtype.is_floating_point and dtype.itemsize > 1
    return not weight.is_packed and weight.dtype in (torch.int64, torch.bool) and not dtype.is_floating_point


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
