"""Whole tensors for PyTorch code that knows nothing of ZeRO-3, and so cannot pass a timeout or promise every rank."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from .._compat import accelerator, partitions
from ..distributed import collectives, opening
from ..distributed.protocol import AbsentError
from ..engine import inventory, listing, registry
from ..engine.listing import Weight
from ..engine.model import Model
from ..engine.operation import Operation, operation
from ..errors import OptionError, RankError
from ..shards import edits, zero3
from . import stream, streaming
from .stream import Stream
from .streaming import StreamOptions

TIMEOUT = 45.0

SAVING = "deepspeed_clean.save_weights(model, folder), which writes on rank 0, or iter_weights(model)"
EDITING = "edit inside deepspeed.zero.GatheredParameters(params, modifier_rank=0), or deepspeed_clean.load_weights()"


@contextlib.contextmanager
def _naming_the_call(action: str, instead: str) -> Iterator[None]:
    """Say what to do, if this block waits for ranks that do not come."""
    try:
        yield
    except AbsentError as error:
        raise RankError(
            f"{action} needs every rank, because ZeRO-3 has divided the weights among them. Do it on every rank, or "
            f"on every rank use {instead}. {error}"
        ) from None


@contextlib.contextmanager
def meeting(params: Sequence[torch.Tensor], action: str, instead: str) -> Iterator[Operation]:
    """Needs the ranks that have parts of these parameters. Raises on all, unless all have come for the same ones."""
    groups = {group for param in params if (group := partitions.group_of(param)) is not None}
    with operation(action, TIMEOUT) as call:
        request = opening.request(action, opening.checksum(list(map(partitions.number_of, params))), None, ())
        with _naming_the_call(action, instead):
            agreement = call.include(collectives.ranks_in(groups))
            opening.unless_refused(agreement.agree(opening.TOPIC, request, opening.decide))
        yield call


def gather(
    params: Sequence[torch.Tensor], device: torch.device | None, action: str, instead: str = SAVING
) -> list[torch.Tensor]:
    """Needs the ranks that have parts of these ZeRO-3 parameters. Returns new tensors, or none without a device."""
    if not params:
        return []
    weights = [Weight((str(partitions.number_of(p)),), partitions.whole_shape(p), p.dtype, tensor=p) for p in params]
    with _naming_the_call(action, instead), operation(action, TIMEOUT) as call:
        model, planned = Model(nn.ParameterList(params)), Stream(stream.units_of(weights), None, None)
        inventory.make_readable(model.given, [], inventory.WEIGHTS)
        options, ranks = StreamOptions(None, False, False, TIMEOUT), collectives.ranks_in(planned.groups())
        channel = streaming.open_stream(call, "iter_weights()", model, ranks, planned, options)
        call.needs_last_round = False  # The stream holds its own.
        return [tensor for _, tensor in streaming.pairs(model, planned, channel, device)]


def placeholders(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list(filter(partitions.is_placeholder, dict.fromkeys(params)))


def at_rest(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Let the prefetches among these parameters arrive, and return those that are still not whole."""
    found = placeholders(params)
    if any(map(partitions.is_in_flight, found)):
        zero3.finish_prefetches(found, [engine.model for engine in registry.find()], TIMEOUT)
    return placeholders(found)


@contextlib.contextmanager
def lent(params: Sequence[torch.Tensor], values: Iterable[torch.Tensor]) -> Iterator[None]:
    """Give parameters that are at rest these whole values, for the length of this block."""
    try:
        for param, whole in zip(params, values, strict=True):
            partitions.set_gathered_copy(param, whole)
        yield
    finally:
        for param in params:
            partitions.drop_gathered_copy(param)


def check_writable(params: Iterable[torch.Tensor]) -> None:
    if any(partitions.is_quantized(param) or partitions.is_transposed(param) for param in params):
        raise OptionError("ZeRO++ has quantized these shards, or ZenFlow has transposed them, so they take no edit.")


@contextlib.contextmanager
def editing(params: Sequence[torch.Tensor], action: str) -> Iterator[None]:
    """Needs the ranks that have parts of them. Makes the parameters whole for this block, and keeps its edits."""
    check_writable(resting := at_rest(params))
    with lent(resting, gather(resting, accelerator.device(), action, EDITING)):
        yield
        for param in resting:
            zero3.overwrite(param, param.data)
        edits.forget(resting)
    edits.write_back(params)
    listing.note_writing(params)


def in_buckets(
    first: Iterable[nn.Parameter], second: Iterable[nn.Parameter]
) -> Iterator[tuple[list[nn.Parameter], list[nn.Parameter]]]:
    """Yield two models' corresponding parameters in runs, each of which takes about one bucket when it is whole."""
    pairs = list(zip(first, second, strict=True))
    for run in stream.runs_of(pairs, (partitions.whole_shape(p).numel() * p.element_size() for p, _ in pairs)):
        yield [pair[0] for pair in run], [pair[1] for pair in run]
