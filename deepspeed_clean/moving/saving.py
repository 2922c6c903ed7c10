"""`save_weights()`."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._compat import HOST, anatomy, fp8, partitions, pytorch
from ..errors import OptionError, SaveError
from ..integrations import conversions, peft_adapters, peft_merging, pretrained
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, calls, hosts, seconds_in
from ..weights import extra_state, guards, progress, stream
from ..weights.stream import Unit
from . import folders, streaming, subject
from .streaming import Options
from .subject import Subject

_Pair = tuple[str, torch.Tensor]


class _Save(NamedTuple):
    """What goes into the folder."""

    units: list[Unit]
    adapters: dict[str, list[str]]  # The names of each adapter's tensors. Empty when a whole model is saved.
    save_configs: Callable[[Path], None]
    extra_states: dict[str, Any]


def save_weights(
    thing: Any,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    master: bool = False,
    merge_adapters: bool = False,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> None:
    """Needs every rank, unless the model is plain. Rank 0 writes what `from_pretrained` loads, or PEFT's adapters.

    An earlier save there is replaced only once the new one is complete. See `iter_weights` for the other arguments.
    """
    with calls.collective("save_weights()") as call:
        options = Options(dtype, master, merge_adapters, seconds_in(timeout))
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise OptionError(f"folder must be a path, not {folder!r}.")
        found, path = subject.of(thing), Path(folder).expanduser()
        is_plain = _is_plain(found, options.timeout)
        if is_plain and hosts.rank() != 0:
            calls.wait_for_rank0(call, options.timeout)
            return
        has_adapters = peft_adapters.names_of(found.model) and not merge_adapters
        save = _adapters(found, options) if has_adapters else _whole_model(found, options)
        ranks = () if is_plain else range(hosts.world_size())
        agreement = RankAgreement(ranks, options.timeout, call.name, channel="save/")
        with agreement.attempt("save the weights"):
            try:
                _write(found, save, path, options, agreement)
            except OSError as error:
                raise SaveError(f"The weights could not be saved in {path}: {error}") from error
        if is_plain:
            calls.finish_alone(call)


def _is_plain(found: Subject, timeout: float) -> bool:
    """Return whether rank 0 has all that it needs, as after a teardown with `weights="rank0"`."""
    if found.engines or any(map(partitions.is_partitioned, found.model.parameters())):
        return False
    return guards.is_discarded(found.model) or not any(weight.split for weight in found.weights(timeout))


def _adapters(found: Subject, options: Options) -> _Save:
    model, weights = found.model, found.weights(options.timeout)
    stepped = {param for engine in found.engines for param in anatomy.parameters_stepped(engine)}
    by_adapter = peft_adapters.files_of(model, weights, stepped)

    def save_configs(folder: Path) -> None:
        for adapter in by_adapter:
            peft_adapters.save_config(model, adapter, peft_adapters.folder_of(adapter, folder))

    names = {adapter: [weight.name for weight in saved] for adapter, saved in by_adapter.items()}
    units = stream.units_of(itertools.chain(*by_adapter.values()))
    return _Save(units, names, save_configs, extra_state.objects_in(model))


def _whole_model(found: Subject, options: Options) -> _Save:
    model, units = peft_merging.base_model_of(found.model), streaming.units_of(found, options)
    if not options.merge_adapters and pretrained.is_pretrained(model) and peft_merging.has_adapters(model):
        raise OptionError(
            f"This {type(model).__name__} has PEFT's layers, which from_pretrained would fill at random. Pass the "
            "PeftModel to save its adapters, or merge_adapters=True."
        )
    planned = streaming.plan(found, units, options)
    outputs, untied = planned.outputs, pretrained.is_untied(model, planned.outputs)
    was_packed, is_packed = (any(weight.is_packed for weight in each) for each in (planned.inputs, outputs))
    unties = untied and pretrained.must_untie_config(model)

    def save_config(folder: Path) -> None:
        pretrained.save_config(model, folder, outputs, untie=unties, is_dequantized=was_packed and not is_packed)

    named = [each for unit in units for each in _under_each_name(model, unit, untied)]
    states = extra_state.objects_in(model)
    if options.merge_adapters:
        states = {peft_adapters.base_name(name): state for name, state in states.items()}
    return _Save(conversions.as_saved(model, named), {}, save_config, states)


def _under_each_name(model: Any, unit: Unit, untied: bool) -> list[Unit]:
    if unit.compute:
        return [unit]
    names = pretrained.names_to_save(model, unit.outputs[0], untied)
    return [Unit(unit.inputs, [replace(unit.outputs[0], names=(name,))]) for name in names]


def _write(found: Subject, save: _Save, folder: Path, options: Options, agreement: RankAgreement) -> None:
    planned, is_writer = streaming.plan(found, save.units, options), agreement.rank == 0
    agreement.agree(f"save_weights({options})")  # From here on, a failure of one rank reaches the others at once.
    for weight in planned.inputs:
        if weight.tensor is not None and not pytorch.is_ordinary(fp8.values_of(weight.tensor)):
            raise OptionError(f"safetensors cannot store {weight.name!r}, which is a {type(weight.tensor).__name__}.")
    if not (outputs := planned.outputs):
        raise OptionError("This model has no weights to save.")
    metadata = {folders.EXTRA_STATE: extra_state.encode(save.extra_states)} if save.extra_states else {}
    nbytes = sum(weight.nbytes for weight in outputs)
    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(folders.locked(folder))
            _check_folder(found, save, folder)
            files = {
                str(peft_adapters.folder_of(adapter, Path()) / folders.ADAPTER): names
                for adapter, names in save.adapters.items()
            } or folders.model_files(folder, {weight.name: weight.nbytes for weight in outputs})
            draft = stack.enter_context(folders.Draft(folder, files, nbytes))
            if not save.adapters:
                draft.write_index()
            save.save_configs(draft.path)
        pairs = streaming.pairs(found, planned, agreement, "stream", HOST if is_writer else None)
        stack.enter_context(contextlib.closing(pairs))
        # Inside the stream's block, so that the others hear the real reason, and not that this rank left the loop.
        with agreement.attempt("save the weights"):
            if is_writer:
                bar = stack.enter_context(progress.bar("Saving weights", nbytes, agreement.rank))
                for file, names in files.items():
                    draft.write(file, dict(_counted(itertools.islice(pairs, len(names)), bar.update)), metadata)
            next(pairs, None)
        if is_writer:
            draft.commit()
    agreement.agree("finish saving")


def _check_folder(found: Subject, save: _Save, folder: Path) -> None:
    """`from_pretrained` applies a folder's adapter to its model. Deleting either one could lose the only copy."""
    if not save.adapters and (folder / folders.ADAPTER_CONFIG).exists():
        raise OptionError(
            f"{folder} has a PEFT adapter, which from_pretrained would apply on top. Use another folder."
        )
    has_model = any((folder / name).exists() for name in folders.MODEL_FILES)
    if "default" in save.adapters and has_model and not peft_adapters.was_loaded_from(found.model, folder):
        raise OptionError(
            f"{folder} has a whole model, to which from_pretrained would apply this adapter. Use another folder."
        )


def _counted(pairs: Iterator[_Pair], advance: Callable[[int], object]) -> Iterator[_Pair]:
    for name, tensor in pairs:
        advance(tensor.nbytes)
        yield name, tensor
