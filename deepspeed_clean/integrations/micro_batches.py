"""Cutting a Trainer's micro-batch into pieces that give the same gradients and logs as the whole."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._compat import pytorch
from ..errors import OptionError
from . import overrides, trl

if TYPE_CHECKING:
    from transformers import Trainer

Inputs = Mapping[str, Any]

_IGNORED = -100
# These compare the samples of a batch with each other, or weigh them in a way of their own.
_WHOLE_BATCH_LOSSES = {"aot", "aot_pair", "aot_unpaired", "sft"}
_WHOLE_BATCH_LIBRARIES = ("trl.", "sentence_transformers.")
# What each of TRL's metrics is a mean over, if not samples.
_SFT_METRICS = {"entropy": "labels", "mean_token_accuracy": "labels"}
_DPO_METRICS = {
    "entropy": "labels",
    "mean_token_accuracy": "chosen",
    "logits/chosen": "chosen",
    "logits/rejected": "rejected",
}
_TOKEN_COUNT, _BALANCE = "_total_train_tokens", "router_aux_loss_coef"


class Piece(NamedTuple):
    inputs: Inputs
    counts: dict[str, int]  # Its samples, and its tokens of each kind.


def reason_not_to_split(trainer: Trainer) -> str | None:
    if not trainer.is_deepspeed_enabled:
        return "it does not use DeepSpeed"
    if not hasattr(trainer, "get_batch_samples"):
        return "that needs transformers 4.46 or later"
    if trl.is_trls(trainer, "DPOTrainer"):
        kinds = {trainer.args.loss_type} if isinstance(trainer.args.loss_type, str) else set(trainer.args.loss_type)
        return next((f"the loss {kind!r} is no mean over pairs" for kind in sorted(kinds & _WHOLE_BATCH_LOSSES)), None)
    is_special = any(kind.__module__.startswith(_WHOLE_BATCH_LIBRARIES) for kind in type(trainer).__mro__)
    return "its loss may need the whole batch" if is_special and not trl.is_trls(trainer, "SFTTrainer") else None


class MicroBatch:
    def __init__(self, trainer: Trainer, inputs: Inputs) -> None:
        self._inputs, self._is_paired = inputs, trl.is_trls(trainer, "DPOTrainer") and "completion_mask" in inputs
        self._shifts = getattr(trainer, "_loss_shifts_labels", True)
        rows = next(
            (
                len(value)
                for value in (inputs.get("input_ids"), *inputs.values())
                if torch.is_tensor(value) and value.dim()
            ),
            1,
        )
        self._starts: list[int] | None = None  # Of the sequences that are packed into one row.
        if (
            rows == 1
            and "position_ids" in inputs
            and "attention_mask" not in inputs
            and inputs["position_ids"].dim() == 2
        ):
            self._starts = _starts_in(inputs["position_ids"])
        self.samples = len(self._starts) - 1 if self._starts else rows // 2 if self._is_paired else rows

    def pieces(self, count: int) -> list[Piece]:
        """Return that many. If there are too few samples, the rest are fillers, which count for nothing."""
        if count == 1:
            return [self._piece(self._inputs, self.samples)]
        real = min(count, self.samples)
        ends = itertools.pairwise(number * self.samples // real for number in range(real + 1))
        found = [self._piece(self._cut(start, stop), stop - start) for start, stop in ends]
        filler = dict(self._cut(0, 1))
        filler.update(
            {
                key: torch.full_like(filler[key], _IGNORED)
                for key in ("labels", "shift_labels")
                if _are_tokens(filler.get(key))
            }
        )
        tokens = (
            int(filler["attention_mask"].sum())
            if "attention_mask" in filler
            else filler.get("position_ids", torch.empty(0)).numel()
        )
        return found + [Piece(filler, dict.fromkeys(found[0].counts, 0) | {"spare": tokens})] * (count - real)

    def _cut(self, start: int, stop: int) -> Inputs:
        offsets = [key for key in self._inputs if key.startswith("cu_seq_lens") and "position_ids" in self._inputs]
        rest = {key: value for key, value in self._inputs.items() if key not in offsets}
        if self._starts:
            tokens, shape = slice(self._starts[start], self._starts[stop]), (1, self._starts[-1])
            cut = {key: value[:, tokens] if _has_rows(key, value, shape) else value for key, value in rest.items()}
        else:
            cut = {key: self._rows(key, value, start, stop) for key, value in rest.items()}
        return cut | {key: self._inputs[key].new_tensor(_starts_in(cut["position_ids"])) for key in offsets}

    def _rows(self, key: str, value: Any, start: int, stop: int) -> Any:
        if isinstance(value, list | tuple) and len(value) == self.samples:
            return value[start:stop]
        if self._is_paired and torch.is_tensor(value) and value.shape[:1] == (2 * self.samples,):
            return torch.cat([half[start:stop] for half in value.chunk(2)])  # The chosen, and then the rejected.
        return value[start:stop] if _has_rows(key, value, (self.samples,)) else value

    def _piece(self, inputs: Inputs, samples: int) -> Piece:
        counts = {"samples": samples, "spare": 0}
        if self._is_paired:
            chosen, rejected = (int(half[:, 1:].sum()) for half in inputs["completion_mask"].chunk(2))
            counts |= {"chosen": chosen, "rejected": rejected, "labels": chosen + rejected}
        elif _are_tokens(labels := inputs.get("shift_labels", inputs.get("labels"))):
            is_shifted = self._shifts and "shift_labels" not in inputs
            counts["labels"] = int((labels[:, is_shifted:] != _IGNORED).sum())
        return Piece(inputs, counts)

    def share_of(self, piece: Piece, pieces: Sequence[Piece]) -> float:
        """Return the piece's part in a mean over the micro-batch."""
        unit = "labels" if "labels" in piece.counts and not self._is_paired else "samples"
        return piece.counts[unit] / max(sum(each.counts[unit] for each in pieces), 1)


def _starts_in(positions: torch.Tensor) -> list[int]:
    """Return where each packed sequence starts, and where the last one ends."""
    return sorted({0, *(positions.flatten() == 0).nonzero().flatten().tolist(), positions.numel()})


def _are_tokens(labels: Any) -> bool:
    return torch.is_tensor(labels) and labels.dim() > 1 and not labels.is_floating_point()


def _has_rows(key: str, value: object, shape: tuple[int, ...]) -> bool:
    """Return whether a value has to be cut, and raise if it cannot be."""
    if not isinstance(value, Mapping | torch.Tensor) or (isinstance(value, torch.Tensor) and not value.dim()):
        return False
    if isinstance(value, Mapping) or value.shape[: len(shape)] != shape:
        raise OptionError(f"The batch cannot be split, since its {key!r} does not have one row for each sample.")
    return True


class _Watched(torch.Tensor):
    """The number of labels in the whole step. It calls back when a loss is first divided by it."""

    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watched = next((each for each in (*args, *(kwargs or {}).values()) if isinstance(each, cls)), None)
        name = getattr(func, "__name__", "")
        with pytorch.without_subclasses():
            result = func(*args, **(kwargs or {}))
        if watched is not None and name in ("to", "detach", "clone", "as_tensor"):
            return _watch(result, watched.on_use)
        if watched is not None and name not in ("__get__", "__repr__", "dim", "size", "numel", "is_floating_point"):
            watched.on_use()
        return result


def _watch(count: torch.Tensor, on_use: Callable[[], None]) -> torch.Tensor:
    watched = count.as_subclass(_Watched)
    watched.on_use = on_use
    return watched


@contextlib.contextmanager
def weighted(trainer: Trainer, share: float, count: torch.Tensor | int | None) -> Iterator[torch.Tensor | None]:
    """Make the loss in this block a piece's part of the whole, and yield the `num_items_in_batch` to pass.

    A loss that divides by that number is such a part already. Whether one does shows only when it runs: many
    `compute_loss` methods take the argument and ignore it. Any other loss is a mean over the piece.
    """
    holders = [each for each in (trainer, *trainer.model.modules()) if isinstance(vars(each).get(_BALANCE), float)]
    coefficients, uses = [vars(each)[_BALANCE] for each in holders], list[None]()

    def on_use() -> None:  # The loss that balances a model's experts is added afterwards, and is a mean.
        uses.append(None)
        for holder, coefficient in zip(holders, coefficients, strict=True):
            vars(holder)[_BALANCE] = coefficient * share

    def compute_loss(_: Trainer, original: Callable[..., torch.Tensor], /, *args: object, **kwargs: object) -> object:
        loss = original(*args, **kwargs)
        if not share:  # A mean over no labels is not a number.
            return loss.nan_to_num() * 0
        return loss if uses else loss * share

    overrides.put(trainer, "compute_loss", compute_loss)
    try:
        yield None if count is None else _watch(torch.as_tensor(count), on_use)
    finally:
        overrides.remove(trainer, "compute_loss")
        for holder, coefficient in zip(holders, coefficients, strict=True):
            vars(holder)[_BALANCE] = coefficient


class Metrics:
    """What a TRL trainer has collected for its next log, at one moment. It adds an entry for each loss."""

    def __init__(self, trainer: Trainer) -> None:
        self._state, self._units = vars(trainer), _DPO_METRICS if trl.is_trls(trainer, "DPOTrainer") else _SFT_METRICS
        self._live: dict[str, list[float]] = self._state["_metrics"]["train"] if "_metrics" in self._state else {}
        self._saved, self._tokens = (
            {key: list(values) for key, values in self._live.items()},
            self._state.get(_TOKEN_COUNT),
        )

    def restore(self) -> None:
        self._live.clear()
        self._live.update({key: list(values) for key, values in self._saved.items()})
        if self._tokens is not None:
            self._state[_TOKEN_COUNT] = self._tokens

    def merge(self, counts: Sequence[Mapping[str, int]]) -> None:
        """Make one entry of those since then. `counts` has those of each piece, summed over the ranks."""
        for key, values in self._live.items():
            start = len(self._saved.get(key, ()))
            if key != "num_tokens" and len(values) - start == len(counts):
                weights = [each.get(self._units.get(key, "samples"), each["samples"]) for each in counts]
                pairs = zip(values[start:], weights, strict=True)
                values[start:] = [sum(value * weight for value, weight in pairs if weight) / max(sum(weights), 1)]
        if self._tokens is not None:
            self._state[_TOKEN_COUNT] -= sum(each["spare"] for each in counts)
            self._live["num_tokens"] = [self._state[_TOKEN_COUNT]]
