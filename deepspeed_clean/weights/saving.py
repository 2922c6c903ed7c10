"""`save_weights()`."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import HOST, fp8, pytorch
from ..distributed import DEFAULT_TIMEOUT, calls, collectives, hosts
from ..engine import extra_state, support
from ..engine.listing import Unit
from ..engine.model import Model
from ..engine.operation import Operation, operation
from ..errors import OptionError, SaveError
from ..integrations import peft_adapters, peft_merging, pretrained
from ..resolve import resolve_one
from ..shards import gather, guards
from . import folders, splits, stream, streaming
from .stream import Channel, Stream
from .streaming import StreamOptions

_Named = tuple[str, torch.Tensor]


class Save(NamedTuple):
    """What goes into the folder."""

    units: list[Unit]
    adapters: dict[str, list[str]]  # The names of each adapter's tensors. Empty when a whole model is saved.
    save_configs: Callable[[Path], None]
    extra_states: dict[str, object]
    may_mix: bool = False  # Whether a model may be put beside an adapter, as `save_pretrained` would.


def save_weights(
    thing: object,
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
    with operation("save_weights()", timeout) as call:
        options = StreamOptions(dtype, master, merge_adapters, call.timeout)
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise OptionError(f"folder must be a path, not {folder!r}.")
        model, path = resolve_one(thing), Path(folder).expanduser()
        support.check("save_weights()", model)
        is_plain = _is_plain(model, call.timeout)
        if is_plain and hosts.rank() != 0:
            calls.wait_for_rank0(call.timeout)
            return
        write(call, model, prepare(model, options), path, () if is_plain else hosts.all_ranks(), options)
        if is_plain:
            calls.finish_alone()


def prepare(model: Model, options: StreamOptions) -> Save:
    """Return what is to be saved, or raise if that cannot be done."""
    has_adapters = peft_adapters.names_of(model.module) and not options.merge_adapters
    save = _adapters(model, options) if has_adapters else _whole_model(model, options)
    for weight in (weight for unit in save.units for weight in unit.inputs):
        if weight.tensor is not None and not pytorch.is_ordinary(fp8.values_of(weight.tensor)):
            raise OptionError(f"safetensors cannot store {weight.name!r}, which is a {type(weight.tensor).__name__}.")
    return save


def write(call: Operation, model: Model, save: Save, path: Path, ranks: Iterable[int], options: StreamOptions) -> None:
    """Needs these ranks, of which the first writes."""
    planned = streaming.plan(model, save.units, options)
    collectives.ranks_in(planned.groups())
    channel = streaming.open_stream(call, "save_weights()", model, ranks, planned, options)
    try:
        _write(model, save, planned, path, channel)
    except OSError as error:
        raise SaveError(f"The weights could not be saved in {path}: {error}.") from error
    call.has_changed = True


def _is_plain(model: Model, timeout: float) -> bool:
    """Return whether rank 0 has all that it needs, as after a teardown with `weights="rank0"`."""
    if model.needs_other_ranks:
        return False
    return guards.is_discarded(model.module) or not any(weight.split for weight in splits.whole_model(model, timeout))


def _adapters(found: Model, options: StreamOptions) -> Save:
    model, weights = found.module, splits.whole_model(found, options.timeout)
    stepped = {param for engine in found.current for param in engine.stepped_params}
    by_adapter = peft_adapters.files_of(model, weights, stepped)

    def save_configs(folder: Path) -> None:
        for adapter in by_adapter:
            peft_adapters.save_config(model, adapter, peft_adapters.folder_of(adapter, folder))

    names = {adapter: [weight.name for weight in saved] for adapter, saved in by_adapter.items()}
    units = stream.units_of(itertools.chain(*by_adapter.values()))
    return Save(units, names, save_configs, extra_state.objects_in(model))


def _whole_model(found: Model, options: StreamOptions) -> Save:
    model, units = peft_merging.base_model_of(found.module), streaming.units_of(found, options)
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

    states = extra_state.objects_in(model)
    if options.merge_adapters:
        states = {peft_adapters.base_name(name): state for name, state in states.items()}
    return Save(streaming.as_in_checkpoint(model, units), {}, save_config, states)


def _write(found: Model, save: Save, planned: Stream, folder: Path, channel: Channel) -> None:
    agreement, is_writer = channel.agreement, channel.agreement.rank == channel.agreement.ranks[0]
    if not (outputs := planned.outputs):
        raise OptionError("This model has no weights to save.")
    metadata = {folders.EXTRA_STATE: extra_state.encode(save.extra_states)} if save.extra_states else {}
    nbytes = sum(weight.nbytes for weight in outputs)
    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(folders.locked(folder))
            if not save.may_mix:
                _check_folder(found, save, folder)
            files = {
                str(peft_adapters.folder_of(adapter, Path()) / folders.ADAPTER): names
                for adapter, names in save.adapters.items()
            } or folders.model_files(folder, {weight.name: weight.nbytes for weight in outputs})
            draft = stack.enter_context(folders.Draft(folder, files, nbytes))
            if not save.adapters:
                draft.write_index()
            save.save_configs(draft.path)
        pairs = streaming.pairs(found, planned, channel, HOST if is_writer else None)
        stack.enter_context(contextlib.closing(pairs))
        # Inside the stream's block, so that the others hear the real reason, and not that this rank left the loop.
        with agreement.attempt("save the weights"):
            if is_writer:
                bar = stack.enter_context(gather.progress_bar("Saving weights", nbytes, agreement.rank))
                for file, names in files.items():
                    draft.write(file, dict(_counted(itertools.islice(pairs, len(names)), bar.update)), metadata)
            next(pairs, None)
        if is_writer:
            draft.commit()


def _check_folder(found: Model, save: Save, folder: Path) -> None:
    """Raise if the save would put a model beside an adapter.

    `from_pretrained` applies a folder's adapter to its model. Deleting either one could lose the only copy.
    """
    if not save.adapters and (folder / folders.ADAPTER_CONFIG).exists():
        raise OptionError(
            f"{folder} has a PEFT adapter, which from_pretrained would apply on top. Use another folder."
        )
    has_model = any((folder / name).exists() for name in folders.MODEL_FILES)
    if "default" in save.adapters and has_model and not peft_adapters.was_loaded_from(found.module, folder):
        raise OptionError(
            f"{folder} has a whole model, to which from_pretrained would apply this adapter. Use another folder."
        )


def _counted(pairs: Iterator[_Named], advance: Callable[[int], object]) -> Iterator[_Named]:
    for name, tensor in pairs:
        advance(tensor.nbytes)
        yield name, tensor
