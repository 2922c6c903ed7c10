"""`save_weights()`."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._compat import HOST, pytorch
from ..errors import OptionError, SaveError
from ..integrations import peft_adapters, peft_merging, pretrained
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, hosts, seconds_in
from ..weights import progress, stream
from ..weights.stream import Unit
from . import folders, streaming, subject
from .streaming import Options
from .subject import Subject

_Pair = tuple[str, torch.Tensor]


class _Job(NamedTuple):
    """What goes into one folder."""

    folder: Path
    stem: str
    units: list[Unit]
    save_config: Callable[[Path], None]


def save_weights(
    thing: Any,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    master: bool = False,
    merge_adapters: bool = False,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> None:
    """Needs every rank, and rank 0 writes. Saves safetensors files that `from_pretrained` loads, or a PEFT adapter.

    An earlier save there is replaced only once the new one is complete. See `iter_weights` for the other arguments.
    """
    options = Options(dtype, master, merge_adapters, seconds_in(timeout))
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OptionError(f"folder must be a path, not {folder!r}.")
    found = subject.of(thing)
    for job in _jobs(found, Path(folder).expanduser(), options):
        agreement = RankAgreement(range(hosts.world_size()), options.timeout, "save_weights()", channel="save/")
        with agreement.attempt("save the weights"):
            try:
                _save(found, job, options, agreement)
            except OSError as error:
                raise SaveError(f"The weights could not be saved in {job.folder}: {error}") from error


def _jobs(found: Subject, folder: Path, options: Options) -> list[_Job]:
    model = found.model
    if (adapters := peft_adapters.names_of(model)) and not options.merge_adapters:
        weights = found.weights(options.timeout)
        return [
            _Job(
                peft_adapters.folder_of(adapter, folder),
                folders.ADAPTER,
                stream.units_of(peft_adapters.saved_weights(model, adapter, weights, "auto")),
                functools.partial(peft_adapters.save_config, model, adapter),
            )
            for adapter in adapters
        ]
    model, units = peft_merging.base_model_of(model), streaming.units_of(found, options)
    outputs = streaming.plan(found, units, options).outputs
    untied = pretrained.is_untied(model, outputs)
    named = [each for unit in units for each in _under_each_name(model, unit, untied)]
    return [_Job(folder, folders.MODEL, named, lambda into: pretrained.save_config(model, into, outputs, untied))]


def _under_each_name(model: Any, unit: Unit, untied: bool) -> list[Unit]:
    if unit.compute:
        return [unit]
    names = pretrained.names_to_save(model, unit.outputs[0], untied)
    return [Unit(unit.inputs, [replace(unit.outputs[0], names=(name,))]) for name in names]


def _save(found: Subject, job: _Job, options: Options, agreement: RankAgreement) -> None:
    planned, is_writer = streaming.plan(found, job.units, options), agreement.rank == 0
    agreement.agree(f"save_weights({options})")  # From here on, a failure of one rank reaches the others at once.
    for weight in planned.inputs:
        if weight.tensor is not None and not pytorch.is_ordinary(weight.tensor):
            raise OptionError(f"safetensors cannot store {weight.name!r}, which is a {type(weight.tensor).__name__}.")
    sizes = {weight.name: weight.nbytes for weight in planned.outputs}
    if not sizes:
        raise OptionError("This model has no weights to save.")
    with contextlib.ExitStack() as stack:
        if is_writer:
            draft = stack.enter_context(folders.Draft(job.folder, job.stem, sizes))
            job.save_config(draft.path)
        pairs = streaming.pairs(found, planned, agreement, "stream", HOST if is_writer else None)
        stack.enter_context(contextlib.closing(pairs))
        # Inside the stream's block, so that the others hear the real reason, and not that this rank left the loop.
        with agreement.attempt("save the weights"):
            if is_writer:
                bar = stack.enter_context(progress.bar("Saving weights", sum(sizes.values()), agreement.rank))
                for file, names in draft.files.items():
                    draft.write(file, dict(_counted(itertools.islice(pairs, len(names)), bar.update)))
            next(pairs, None)
        if is_writer:
            draft.commit()
    agreement.agree("finish saving")


def _counted(pairs: Iterator[_Pair], advance: Callable[[int], object]) -> Iterator[_Pair]:
    for name, tensor in pairs:
        advance(tensor.nbytes)
        yield name, tensor
