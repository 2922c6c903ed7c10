"""A Trainer's steps in `recoverable` blocks, repeated in smaller micro-batches when one runs out of memory."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..distributed import DEFAULT_TIMEOUT, hosts
from ..engine.events import apply_on_import, wrap
from ..engine.operation import operation
from ..errors import OptionError, StepFailedError, warn
from ..integrations import micro_batches, overrides
from ..integrations.micro_batches import Inputs, Metrics, MicroBatch, Piece
from . import recoverable

if TYPE_CHECKING:
    from transformers import Trainer

TrainingStep = Callable[..., torch.Tensor]
Count = torch.Tensor | int | None

_log = logging.getLogger("deepspeed_clean")


def install(trainer: Trainer, timeout: float) -> None:
    if reason := micro_batches.reason_not_to_split(trainer):
        raise OptionError(f"The batches of this {type(trainer).__name__} cannot be split: {reason}.")
    splitter = _Splitter(timeout)
    overrides.put(trainer, "get_batch_samples", splitter.get_batch_samples)
    overrides.put(trainer, "training_step", splitter.training_step)


def split_for_every_trainer() -> None:
    """Do what `deepspeed-clean run --split-batches` asks for, for the rest of the process."""
    apply_on_import(
        ExitStack(), "transformers.trainer", lambda undo, module: wrap(undo, module.Trainer, "train", _train)
    )


def _train(original: Callable[..., object], trainer: Trainer, /, *args: object, **kwargs: object) -> object:
    try:
        install(trainer, DEFAULT_TIMEOUT)
    except OptionError as error:
        warn(f"--split-batches does nothing here. {error}")
    return original(trainer, *args, **kwargs)


class _Splitter:
    """It keeps the micro-batches of a step until the last has come, since a failure in one undoes them all."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._waiting = timeout, list[Inputs]()

    def get_batch_samples(
        self, _: Trainer, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        self._waiting.clear()  # An earlier `train()` may have ended between two micro-batches.
        return original(*args, **kwargs)

    def training_step(
        self,
        trainer: Trainer,
        original: TrainingStep,
        model: nn.Module,
        inputs: Inputs,
        num_items_in_batch: Count = None,
    ) -> torch.Tensor:
        self._waiting.append(inputs)
        if not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=trainer.args.device)
        step, self._waiting = _Step(trainer, original, model, self._waiting, num_items_in_batch, self._timeout), []
        return step.take()


class _Step:
    def __init__(
        self,
        trainer: Trainer,
        train: TrainingStep,
        engine: nn.Module,
        batches: list[Inputs],
        count: Count,
        timeout: float,
    ) -> None:
        self._trainer, self._train, self._engine = trainer, train, engine
        self._batches, self._count, self._timeout = batches, count, timeout

    def take(self) -> torch.Tensor:
        metrics, parts, attempt = Metrics(self._trainer), 1, self._whole
        while True:
            try:
                with recoverable(self._engine, timeout=self._timeout):
                    return attempt()
            except StepFailedError as error:
                metrics.restore()
                if not error.out_of_memory:
                    raise
                attempt = self._split(parts := 2 * parts, error)

    def _whole(self) -> torch.Tensor:
        last = len(self._batches) - 1
        losses = [self._run(inputs, self._count, is_last=index == last) for index, inputs in enumerate(self._batches)]
        return torch.stack(losses).sum()

    def _run(self, inputs: Inputs, count: Count, *, is_last: bool) -> torch.Tensor:
        self._trainer.accelerator.sync_gradients = is_last
        try:
            return self._train(self._engine, inputs, count)
        finally:
            self._trainer.accelerator.sync_gradients = True

    def _split(self, parts: int, error: StepFailedError) -> Callable[[], torch.Tensor]:
        """Needs every rank. Returns the next attempt, in which every rank has equally many pieces."""
        with operation("split_batches_on_oom()", self._timeout) as call:
            agreement = call.include(hosts.all_ranks())
            batches = [MicroBatch(self._trainer, inputs) for inputs in self._batches]
            largest = agreement.agree("count samples", [each.samples for each in batches], _largest)
            if parts // 2 >= max(largest):
                raise StepFailedError(f"A single sample does not fit. {error}", error.ranks, True) from error
            pieces = [each.pieces(min(parts, samples)) for each, samples in zip(batches, largest, strict=True)]
            totals = agreement.agree("count tokens", [[piece.counts for piece in each] for each in pieces], _summed)
        if hosts.rank() == 0:
            _log.warning(
                "Step %d ran out of memory on rank(s) %s. Repeating it with each micro-batch in %d parts.",
                *(self._trainer.state.global_step + 1, error.ranks, min(parts, max(largest))),
            )

        def attempt() -> torch.Tensor:
            return torch.stack(
                list(map(self._in_pieces, batches, pieces, totals, _flags_for_last(len(batches))))
            ).sum()

        return attempt

    def _in_pieces(
        self, batch: MicroBatch, pieces: list[Piece], totals: list[dict[str, int]], is_last: bool
    ) -> torch.Tensor:
        metrics, losses = Metrics(self._trainer), []
        for piece, is_last_piece in zip(pieces, _flags_for_last(len(pieces)), strict=True):
            with micro_batches.weighted(self._trainer, batch.share_of(piece, pieces), self._count) as count:
                losses.append(self._run(piece.inputs, count, is_last=is_last and is_last_piece))
        metrics.merge(totals)
        return torch.stack(losses).sum()


def _flags_for_last(count: int) -> list[bool]:
    return [number == count - 1 for number in range(count)]


def _largest(samples_by_rank: Mapping[int, list[int]]) -> list[int]:
    return list(map(max, zip(*samples_by_rank.values(), strict=True)))


def _summed(counts_by_rank: Mapping[int, list[list[dict[str, int]]]]) -> list[list[dict[str, int]]]:
    """Add up the ranks' counts for each piece of each micro-batch."""

    def total(counts: tuple[dict[str, int], ...]) -> dict[str, int]:
        found = Counter[str]()
        for each in counts:
            found.update(each)
        return found

    batches = zip(*counts_by_rank.values(), strict=True)
    return [list(map(total, zip(*batch, strict=True))) for batch in batches]
