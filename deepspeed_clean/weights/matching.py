"""Which of a model's weights each name in a source means, and whether its tensor fits."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._compat import partitions
from ..engine import extra_state, listing
from ..engine.listing import Weight
from ..errors import OptionError
from ..integrations import peft_adapters, peft_merging, pretrained
from .sources import SourcePart

Match = tuple[str, Weight, torch.Tensor]

_WRAPPER = re.compile(r"^(module|_forward_module)\.")
_NAMES_SHOWN = 5


class Unmatched(NamedTuple):
    """As `load_state_dict` returns it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Matcher:
    def __init__(self, model: torch.nn.Module, weights: Sequence[Weight]) -> None:
        self._model, self._base = model, peft_merging.base_model_of(model)
        self._holders = extra_state.holders(model)
        self._weights = [weight for weight in weights if weight.name not in self._holders]
        self._own = {name: weight for weight in self._weights for name in weight.names}
        self._active = peft_adapters.active(model)[:1]
        self._in_adapter: dict[str, Weight] = {}
        self._in_base = self._own
        if self._active:
            self._in_adapter = self._file_of(self._active[0])
            self._in_base = {peft_adapters.base_name(name): weight for name, weight in self._own.items()}
        self._buffers = {listing.without_silent_wrappers(name) for name, _ in self._base.named_buffers()}
        self._found: set[Weight] = set()
        self._unknown: list[str] = []
        self._of_adapters: dict[Weight, None] = {}  # The weights of the adapters that the source is for.
        self._tensor_states = [weight.name for weight in weights if weight.name in self._holders]
        self.extra_states: dict[str, Callable[[], None]] = {}

    def _file_of(self, adapter: str) -> dict[str, Weight]:
        by_tensor = {id(weight.tensor): weight for weight in self._weights}
        saved = peft_adapters.saved_weights(self._model, adapter, self._weights, embeddings=False)
        return {weight.name: by_tensor[id(weight.tensor)] for weight in saved}

    def match(self, part: SourcePart) -> Iterator[Match]:
        """Yield the weight that each of the source's tensors is for.

        Each tensor must be used before the next is taken: the source may be filling one buffer again and again.
        """
        pairs = self._without_extra_state(part.pairs)
        if part.adapter is not None:
            if part.config_folder is not None:
                peft_adapters.check_config(self._model, part.adapter, part.config_folder)
            yield from self._match_all(self._through_peft(part.adapter, dict(pairs)).items())
            return
        converts = pretrained.has_conversions(self._base)
        others: dict[str, torch.Tensor] = {}
        for name, tensor in pairs:
            # A checkpoint may have another layout under the model's own names. A state_dict has the model's.
            weight = None if converts and part.is_checkpoint else self._lookup(name)
            if weight and not (converts and tensor.shape != weight.shape):
                yield name, weight, self._checked(name, weight, tensor)
            elif part.is_lasting or tensor.is_meta:
                others[name] = tensor
            else:
                others[name] = tensor.to("cpu", copy=True) if converts or self._active else tensor.new_empty(0)
        older = {name: others.pop(name) for name in list(others) if self._is_older_adapters(name)}
        yield from self._match_all(pretrained.as_loaded(self._base, others, self._in_base))
        if older:
            yield from self._match_all(self._through_peft(self._active[0], older).items())

    def _without_extra_state(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
        holders = {peft_adapters.base_name(name): name for name in self._holders} | {n: n for n in self._holders}
        for name, value in pairs:
            if not name.endswith(extra_state.KEY):
                yield name, value
            elif own := next(filter(None, map(holders.get, self._spellings(name))), None):
                self.extra_states[own] = extra_state.checked_setter(own, self._holders[own], value)
            elif value is not None:
                self._unknown.append(name)

    def _is_older_adapters(self, name: str) -> bool:
        return bool(self._active) and ".lora_" in name and self._lookup(name) is None

    def _through_peft(self, adapter: str, saved: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self._of_adapters.update(dict.fromkeys(self._file_of(adapter).values()))
        expected = peft_adapters.saved_weights(self._model, adapter, self._weights, embeddings=False)
        return peft_adapters.as_loaded(self._model, adapter, saved, expected)

    def _match_all(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Match]:
        for name, tensor in pairs:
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
            if spelling not in self._own and spelling in self._in_adapter and not self._of_adapters:
                self._of_adapters.update(dict.fromkeys(self._in_adapter.values()))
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
            if weight.is_packed:
                problem += ". A quantized layer takes only weights that were quantized in the same way"
            raise OptionError(f"{name!r} in the source {problem}.")
        return tensor

    def beside_adapters(self) -> list[str]:
        """Return the names of the base model's weights that came with an adapter."""
        return [weight.name for weight in self._found if self._of_adapters and weight not in self._of_adapters]

    def unmatched(self, strict: bool) -> Unmatched:
        """Return the names without a match, or raise. A saved adapter need not have the base model's weights."""
        adapter = dict.fromkeys(self._in_adapter.values())
        only_adapters = self._of_adapters or (adapter if self._found <= adapter.keys() else {})
        wanted = (weight.name for weight in only_adapters or self._weights if weight not in self._found)
        missing = [name for name in wanted if not pretrained.may_be_missing(self._base, name)]
        if not only_adapters:
            missing += [name for name in self._tensor_states if name not in self.extra_states]
        if not self._found or (strict and (missing or self._unknown)):
            lists = {"The source lacks": missing, "The model lacks": self._unknown}
            problems = " ".join(f"{title} {_some(names)}." for title, names in lists.items() if names)
            raise OptionError(f"{problems} To load the others, pass strict=False." if self._found else problems)
        # Pairs of tensors cannot have these, and neither have the first release's saves. So they are only reported.
        objects = [name for name in extra_state.objects_in(self._model) if name not in self.extra_states]
        return Unmatched([*missing, *objects], self._unknown)


def _can_cast(dtype: torch.dtype, weight: Weight) -> bool:
    """Return whether the weight can take this dtype.

    Integers and 8-bit floats in place of a float weight are quantized, and mean nothing without their scales.
    """
    if weight.can_cast:
        return dtype.is_floating_point and dtype.itemsize > 1
    return not weight.is_packed and weight.dtype in (torch.int64, torch.bool) and not dtype.is_floating_point


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
