"""Phase one: decide what will happen, with every rank that must take part. A refusal here changes nothing."""

import warnings
import zlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._compat import accelerator, blocks, features, masters, parallel, partitions, pytorch
from .._compat.accelerator import HOST
from .._compat.spread import Spread
from ..errors import DeepSpeedCleanWarning, DoesNotFitError, NoWeightsError, OptionError, RankError
from ..meeting import Meeting
from ..memory.inventory import Inventory
from ..reports import Placement
from . import fit, guards, pending
from .options import Options
from .target import Target

_ALONE = " to gather weights; weights='sharded' needs no other rank"


@dataclass
class Plan:
    placement: Placement
    destination: torch.device | None  # None: this rank keeps no whole weights.
    stays: bool  # The model is plain already, and no place was asked for.
    master: bool
    masters: dict[nn.Parameter, Spread]
    blocks: list[Any]
    editors: dict[int, int | None]  # By parameter id, the rank whose edits count; None in a read-only block.
    meeting: Meeting
    notes: list[str]


def check(target: Target, options: Options, inventory: Inventory) -> Plan:
    """Needs every rank to gather weights, to close a block with a `modifier_rank`, or to finish a checkpoint."""
    partitioned = target.partitioned
    placement = _placement(target, options)
    found_masters = _masters(target) if options.master else {}
    open_blocks = blocks.open_on(partitioned)
    editors = {key: rank for block in open_blocks for key, rank in blocks.modifiers(block).items()}
    edited = [param for param in partitioned if editors.get(id(param)) is not None and partitions.is_gathered(param)]
    sources = {param: partitions.spread(param) for param in partitioned} | found_masters
    moved = {param: sources[param] for param in edited} if placement in ("sharded", "discard") else sources

    groups = list({id(s.group): s.group for s in moved.values() if s.group is not None and s.ranks > 1}.values())
    writers = [rank for facts in target.engines for rank in features.checkpoint_ranks(facts.engine)]
    meeting = Meeting([*_ranks_in(groups), *writers], options.timeout, "this teardown", _ALONE)
    destination = _destination(placement, meeting.rank)
    stays = placement == "device" and options.weights != "device" and _is_plain(target)
    layout = [
        (partitions.number_of(param), source.shape, source.dtype, source.ranks, editors.get(id(param)))
        for param, source in moved.items()
        if source.ranks > 1
    ]
    messages = meeting.exchange(
        "start",
        {
            "call": f"weights={options.weights!r}, master={options.master}",
            "layout": zlib.crc32(repr(layout).encode()),
            "issued": {
                str(_ranks_in([group])) + group.group_name: pytorch.collectives_issued(group) for group in groups
            },
            "refusal": _refusal(target, placement, edited, meeting),
            "demand": fit.demand(target, sources, None if stays else destination, options.master, inventory),
        },
    )
    _check_agreement(messages)

    notes = _notes(target, placement, options, found_masters)
    shortage = fit.shortage([message["demand"] for message in messages.values()], every_rank=placement != "rank0")
    if shortage and options.weights == "auto" and partitioned:
        placement, destination = "sharded", None
        notes.append(
            f"The weights stay sharded, because {shortage}. Give the model to a new ZeRO-3 engine, or call "
            "deepspeed_clean.release(model, weights='rank0') or weights='device' on every rank."
        )
        warnings.warn(notes[-1], DeepSpeedCleanWarning, stacklevel=4)
    elif shortage:
        raise DoesNotFitError(
            f"weights={options.weights!r} does not fit: {shortage}. Nothing was changed. "
            "Free some memory, or pass another mode; weights='sharded' needs none."
        )
    return Plan(placement, destination, stays, options.master, found_masters, open_blocks, editors, meeting, notes)


def _placement(target: Target, options: Options) -> Placement:
    if guards.is_discarded(target.model):
        on_other_rank = options.weights == "rank0" and dist.is_initialized() and dist.get_rank() != 0
        if options.weights not in ("auto", "discard") and not on_other_rank:
            raise NoWeightsError("This model's weights were discarded by an earlier teardown; none are left to place.")
        return "discard"
    if options.weights == "auto":
        return "cpu" if target.partitioned else "device"
    if options.weights == "sharded" and not target.partitioned:  # Below stage 3 a rank's share is the whole model.
        return "device"
    return options.weights


def _is_plain(target: Target) -> bool:
    return not target.engines and not any(map(pending.is_marked, target.params))


def _destination(placement: Placement, rank: int) -> torch.device | None:
    if placement == "device":
        return accelerator.device()
    return HOST if placement == "cpu" or (placement == "rank0" and rank == 0) else None


def _masters(target: Target) -> dict[nn.Parameter, Spread]:
    found = {param: master for facts in target.engines for param, master in masters.of(facts.engine).items()}
    # In the order of the parameters, which is the same on every rank.
    return {param: master for param in target.params if (master := pending.master_of(param) or found.get(param))}


def _ranks_in(groups: list[dist.ProcessGroup]) -> list[int]:
    try:
        return sorted({rank for group in groups for rank in dist.get_process_group_ranks(group)})
    except (KeyError, ValueError):
        raise RankError(
            "The weights are divided among ranks whose process group has been destroyed. Nothing was changed. "
            "Tear the engine down before destroy_process_group(), or pass weights='sharded' or 'discard'."
        ) from None


def _splits(target: Target) -> str:
    kinds = [kind for facts in target.engines for kind in facts.splits] or parallel.splits(target.modules)
    return " and ".join(dict.fromkeys(kinds))


def _refusal(target: Target, placement: Placement, edited: list[nn.Parameter], meeting: Meeting) -> str | None:
    """A reason, known perhaps to this rank alone, why going on would lose weights."""
    if placement == "rank0" and (splits := _splits(target)):
        return f"weights='rank0' would lose what {splits} parallelism keeps on other ranks. Pass weights='cpu'."
    if placement == "rank0" and target.partitioned and 0 not in meeting.ranks:
        return "weights='rank0' would lose these weights, of which rank 0 has no shard. Pass weights='cpu'."
    if not all(map(partitions.has_its_shape, edited)):
        return "A parameter changed its shape inside GatheredParameters, so it no longer fits its shards."
    return None


def _check_agreement(messages: dict[int, Any]) -> None:
    calls = {message["call"]: rank for rank, message in reversed(messages.items())}
    if len(calls) > 1:
        listing = "; ".join(f"rank {rank}: {call}" for call, rank in sorted(calls.items(), key=lambda item: item[1]))
        raise RankError(f"The ranks passed different options ({listing}). Nothing was changed.")
    for message in messages.values():
        if message["refusal"]:
            raise OptionError(f"{message['refusal']} Nothing was changed.")
    if len({message["layout"] for message in messages.values()}) > 1:
        raise RankError(
            "The ranks are releasing different models, or have different GatheredParameters blocks open. "
            "Nothing was changed."
        )
    issued: dict[str, int | None] = {}
    if any(issued.setdefault(g, n) != n for message in messages.values() for g, n in message["issued"].items()):
        raise RankError(
            "The ranks are out of step: some started a collective that others did not, so a gather would mix up "
            "their data. Nothing was changed. weights='sharded' and 'discard' need no collective."
        )


def _notes(target: Target, placement: Placement, options: Options, found: dict[nn.Parameter, Spread]) -> list[str]:
    notes = []
    if placement != "discard" and (splits := _splits(target)):
        notes.append(f"Under {splits} parallelism the model holds only this rank's part of the weights.")
    if target.shared_params:
        notes.append(f"{len(target.shared_params)} parameters were left to another engine that still uses them.")
    if options.master and (count := sum(fit.is_16_bit(p) and p not in found for p in target.params)):
        notes.append(f"{count} parameters had no master copy, and were widened from 16 bits.")
    return notes
