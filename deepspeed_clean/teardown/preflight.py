"""Phase one: decide what will happen, with every rank that must take part. A refusal here changes nothing."""

import functools
from dataclasses import dataclass

import torch
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import nn

from .._compat import HOST, accelerator, blocks, features, parameters, partitions
from ..distributed import RankAgreement, collectives, hosts, opening
from ..distributed.streams import Synchronization
from ..engine import support
from ..engine.operation import Operation
from ..errors import DeepSpeedCleanError, DoesNotFitError, NoWeightsError, OptionError, RankError, warn
from ..memory import capacity
from ..reports import Placement
from ..shards import guards, masters, pending, zero3
from ..shards.gather import Sources, by_group
from ..shards.sharded import ShardedTensor
from . import claims, handshake
from .accounting import Accounting, sizes_needed
from .options import Options
from .target import Target

_ALONE = " to gather weights; weights='sharded' needs no other rank"
_WITHOUT_GROUP = ", or pass weights='sharded' or 'discard'"
_RECOVER = "Call it with weights='sharded' on every rank, and then deepspeed_clean.release(model)."
_STUCK = (
    "The GPU is blocked by a collective that another rank never joined, so cached memory was not returned. "
    "deepspeed_clean.release(model) returns it once that collective has ended."
)


@dataclass
class Plan:
    placement: Placement
    destination: torch.device | None  # None: this rank keeps no whole weights.
    stays: bool  # The model is plain already, and no place was asked for.
    master: bool
    masters: dict[nn.Parameter, ShardedTensor]
    blocks: list[GatheredParameters]
    editors: dict[int, int | None]  # By parameter id, the rank whose edits count; None in a read-only block.
    agreement: RankAgreement
    notes: list[str]
    is_stuck: bool  # A collective blocks this rank's GPU, so nothing may wait for the GPU.
    private: bool  # The model's process groups are out of step or broken, so a gather needs one of its own.


def check(call: Operation, target: Target, options: Options, accounting: Accounting) -> Plan:
    """Needs every rank to gather weights, to close a block with a `modifier_rank`, or to finish a checkpoint."""
    device = Synchronization()
    partitioned = target.partitioned
    placement = _placement(target, options)
    found_masters = _masters(target) if options.master else {}
    open_blocks = blocks.open_on(partitioned)
    editors = {key: rank for block in open_blocks for key, rank in blocks.modifiers(block).items()}
    edited = [param for param in partitioned if editors.get(id(param)) is not None and partitions.is_gathered(param)]
    shards = {param: zero3.shard_of(param) for param in partitioned}
    sources = shards | found_masters
    moved = {param: sources[param] for param in edited} if placement in ("sharded", "discard") else sources

    groups = list(by_group(moved))
    writers = [rank for facts in target.engines for rank in features.checkpoint_ranks(facts.engine.raw)]
    needed = [*collectives.ranks_in([*groups, *partitions.replica_groups(moved)], _WITHOUT_GROUP), *writers]
    sharers = [] if guards.is_discarded(target.model) else _ranks_with_other_parts(target, shards)
    can_go_alone = placement == "discard" and len(set(needed)) < 2
    agreement = call.include(sharers if can_go_alone else needed, _ALONE)
    destination = _destination(placement, agreement.rank)
    stays = placement == "device" and options.weights != "device" and _is_plain(target)
    layout = [(partitions.number_of(p), s.shape, s.dtype, s.ranks, editors.get(id(p))) for p, s in moved.items()]
    freed = functools.cache(lambda: accounting.freed_first(sources))

    def demand(placement: Placement, destination: torch.device | None) -> capacity.Demand:
        wanted = sizes_needed(target, sources, placement, destination, options.master)
        others: capacity.Others = "nothing" if placement == "rank0" else "alike"
        return capacity.demand(wanted, freed() if wanted.total() else None, others)

    identity = [(partitions.number_of(param), shard.shape) for param, shard in shards.items()]
    request = handshake.TeardownRequest(
        **opening.request(
            f"weights={options.weights!r}, master={options.master}",
            opening.checksum([entry for entry in layout if entry[3] > 1]),
            _refusal(target, placement, found_masters, edited, agreement),
            (),
        ),
        model=str(opening.checksum(identity)) if identity else "",
        engine=max((facts.order[1] for facts in target.engines), default=0),
        can_go_alone=can_go_alone,
        has_engine=target.has_whole_engine,
        demand=demand(placement, None if stays else destination),
        fallback=demand("sharded", None) if options.weights == "auto" and partitioned else None,
    )
    if placement != "discard" and not set(sharers) <= set(agreement.ranks):
        claims.make(request["model"], request["call"])
    verdict = handshake.reach(agreement, request, groups, device)
    notes = _notes(target, placement, options, found_masters)
    if verdict.shortfall:
        placement, destination = _without_room(verdict, options, notes), None
    if can_go_alone:
        agreement = call.include(())
    is_stuck = not device.ends_within(min(options.timeout, handshake.LONGEST_QUEUE) if agreement.is_alone else 0)
    needs_gpu = options.master or bool(edited) or options.weights == "device"
    copies_live_weights = target.has_whole_engine and destination == HOST
    if verdict.is_out_of_step or (is_stuck and copies_live_weights) or ((is_stuck or verdict.is_stuck) and needs_gpu):
        raise RankError(
            "The ranks are out of step: some started a collective that others did not. Nothing was changed. "
            + _RECOVER
        )
    if is_stuck:
        notes.append(_STUCK)
    return Plan(
        placement=placement,
        destination=destination,
        stays=stays,
        master=options.master,
        masters=found_masters,
        blocks=open_blocks,
        editors=editors,
        agreement=agreement,
        notes=notes,
        is_stuck=is_stuck,
        private=verdict.needs_private_group,
    )


def _without_room(verdict: handshake.Conclusion, options: Options, notes: list[str]) -> Placement:
    shortfall = f"the weights need {verdict.shortfall}"
    if verdict.shards_fit:
        notes.append(
            f"The weights stay sharded, because {shortfall}. Give the model to a new ZeRO-3 engine, or call "
            "deepspeed_clean.release(model, weights='rank0') or weights='device' on every rank."
        )
        warn(notes[-1])
        return "sharded"
    raise DoesNotFitError(
        f"weights={options.weights!r} does not fit: {shortfall}. Nothing was changed. "
        "Free some memory, or pass another mode; weights='sharded' without master=True needs none."
    )


def _placement(target: Target, options: Options) -> Placement:
    if guards.is_discarded(target.model):
        on_other_rank = options.weights == "rank0" and hosts.rank() != 0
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


def _masters(target: Target) -> dict[nn.Parameter, ShardedTensor]:
    found = {param: master for facts in target.engines for param, master in masters.of(facts.engine.raw).items()}
    # In the order of the parameters, which is the same on every rank.
    return {param: master for param in target.params if (master := pending.master_of(param) or found.get(param))}


def _ranks_with_other_parts(target: Target, shards: Sources) -> list[int]:
    """Return the ranks whose part of the model is useless without this rank's."""
    if hosts.world_size() > 1 and target.resolved.splits:
        return list(range(hosts.world_size()))
    groups = [*by_group(shards), *partitions.replica_groups(shards)]
    return [rank for group in groups for rank in collectives.members(group) or ()]


def _refusal(
    target: Target, placement: Placement, found_masters: Sources, edited: list[nn.Parameter], agreement: RankAgreement
) -> DeepSpeedCleanError | None:
    """Return a reason, known perhaps to this rank alone, why going on would lose weights."""
    if placement != "discard" and (count := _emptied_by_hand(target, found_masters)):
        return NoWeightsError(
            f"On rank {agreement.rank}, {count} parameters have had their data, shard or master copy emptied by hand, "
            "so teardown cannot hand back their weights. Nothing was changed. weights='discard' frees the rest."
        )
    if placement == "rank0" and (error := support.refusal('release(weights="rank0")', target.resolved)):
        return error
    if placement == "rank0" and target.partitioned and 0 not in agreement.ranks:
        return OptionError(
            "weights='rank0' would lose these weights, of which rank 0 has no shard. Pass weights='cpu'."
        )
    if not all(map(partitions.has_its_shape, edited)):
        return OptionError("A parameter changed its shape inside GatheredParameters, so it no longer fits its shards.")
    return None


def _emptied_by_hand(target: Target, found_masters: Sources) -> int:
    emptied = {param for facts in target.engines for param in facts.emptied}
    emptied.update(filter(parameters.has_lost_its_shard, target.params))
    emptied.update(param for param, master in found_masters.items() if master.is_cut_short())
    return len(emptied)


def _notes(target: Target, placement: Placement, options: Options, found: Sources) -> list[str]:
    notes = []
    if placement != "discard" and (splits := " and ".join(target.resolved.splits)):
        notes.append(f"Under {splits} parallelism the model holds only this rank's part of the weights.")
    if target.shared_params:
        notes.append(f"{len(target.shared_params)} parameters were left to another engine that still uses them.")
    if options.master and (count := sum(target.can_widen(p) and p not in found for p in target.params)):
        notes.append(f"{count} parameters had no master copy, and were widened from 16 bits.")
    if options.master and target.quantized_layers:
        notes.append(f"{len(target.quantized_layers)} quantized layers keep their frozen weights as they are.")
    return notes
