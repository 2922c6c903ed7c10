"""Weights of which each rank has a whole copy. A failure can come when only some ranks have edited theirs.

An edit through `data` shows in nothing but the values, so the ranks compare fingerprints after a failure. What the
engine trains was equal before the block. Of the other parameters only an earlier fingerprint can tell, since each rank
may have its own. That is taken at the start of each block until two in a row agree, so constant ones cost nothing.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypedDict

import torch
import torch.distributed as dist
from torch import nn

from .._compat import accelerator, fp8, parallel, partitions, pytorch, quantized
from ..distributed import RankAgreement, collectives, opening
from ..engine.view import Engine, modules_in
from ..memory import fingerprint, parked
from ..memory.capacity import is_out_of_memory


class _Baseline(NamedTuple):
    models: list[int]  # By id.
    trained: set[int]  # By id. A block may change `requires_grad`, and fail before every rank has done so.
    fingerprints: dict[str, int | None]  # Of the other parameters.
    is_steady: bool


class _Copy(TypedDict):
    """One rank's message about one set of replicas. A fingerprint is None if the GPU had no room for it."""

    ranks: int
    sizes: int
    before: int | None
    is_recent: bool  # `before` is from the start of this block.
    now: int | None


class _Replicas(NamedTuple):
    group: dist.ProcessGroup
    is_trained: bool
    tensors: list[torch.Tensor]


class Replicas:
    def __init__(self, engine: Engine, models: Sequence[nn.Module]) -> None:
        self._engine, self._models, self._is_recent = engine, models, False
        self._baseline: _Baseline | None = None

    def note_start(self) -> _Baseline:
        """Take the earlier fingerprints, unless they have stopped changing. It can be repeated."""
        if self._baseline is None:
            self._baseline = self._engine.bookkeeping.replica_baseline = self._next_baseline()
        return self._baseline

    def _next_baseline(self) -> _Baseline:
        engine, last, models = self._engine, self._engine.bookkeeping.replica_baseline, list(map(id, self._models))
        stepped = engine.stepped_params if parallel.averages_gradients(engine.raw) else []
        trained = {id(param) for param in stepped if param.requires_grad}
        if isinstance(last, _Baseline) and last.is_steady and (last.models, last.trained) == (models, trained):
            return last
        found = {name: _fingerprint(each) for name, each in self._find(trained).items() if not each.is_trained}
        self._is_recent = True
        return _Baseline(models, trained, found, isinstance(last, _Baseline) and last.fingerprints == found)

    def make_equal(self, agreement: RankAgreement, failed: Collection[int]) -> bool:
        """Needs every rank. All get the values of one that has not failed. Returns False if some still differ."""
        baseline, bookkeeping = self.note_start(), self._engine.bookkeeping
        found, bookkeeping.replica_baseline = self._find(baseline.trained), None
        copies = {
            name: _Copy(
                ranks=each.group.size(),
                sizes=opening.checksum([tensor.nbytes for tensor in each.tensors]),
                before=0 if each.is_trained else baseline.fingerprints.get(name),
                is_recent=each.is_trained or self._is_recent,
                now=_fingerprint(each),
            )
            for name, each in found.items()
        }
        sources: dict[str, int | None] = agreement.agree("compare weights", copies, partial(_choose_sources, failed))
        messages = [
            (tensor, source, each.group)
            for name, each in sorted(found.items())
            if (source := sources.get(name)) is not None
            for tensor in each.tensors
        ]
        if messages:  # The master weights may have an edit that is about to be undone.
            bookkeeping.weights_after_update = None
        collectives.broadcast(messages, agreement.timeout)
        return None not in sources.values()

    def _find(self, trained: Collection[int]) -> dict[str, _Replicas]:
        """Return the replicas, by names that the ranks share, apart from sets that are asleep."""
        found, seen, asleep = dict[str, _Replicas](), set[torch.Tensor](), set[str]()
        for number, modules in enumerate(map(modules_in, self._models)):
            seen.update(quantized.never_cast(quantized.layers_among(modules)))  # A layer may rearrange these.
            for param in pytorch.parameters_of(modules):
                group = parallel.replica_group(self._engine.raw, param)
                if group is None or param in seen or partitions.is_partitioned(param):
                    continue
                seen.add(param)
                name = f"{number}/{collectives.name_of(group)}/{id(param) in trained}"
                if parked.is_parked(param):
                    asleep.add(name)
                elif (values := _memory_of(param)) is not None:
                    found.setdefault(name, _Replicas(group, id(param) in trained, [])).tensors.append(values)
        return {name: each for name, each in found.items() if name not in asleep}


def _memory_of(param: torch.Tensor) -> torch.Tensor | None:
    """Return a flat view of a parameter's values, also of one in `channels_last`."""
    values = fp8.values_of(param)
    if not (pytorch.is_ordinary(values) and values.device == accelerator.device() and values.numel()):
        return None
    in_order = values.data.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return in_order.view(-1) if in_order.is_contiguous() else None


def _fingerprint(replicas: _Replicas) -> int | None:
    try:
        return fingerprint.of(replicas.tensors)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None


def _choose_sources(failed: Collection[int], by_rank: Mapping[int, dict[str, _Copy]]) -> dict[str, int | None]:
    """Return a source for each set that has come to differ, or None where a rank's own values could be lost."""
    sources: dict[str, int | None] = {}
    for name in {name for copies in by_rank.values() for name in copies}:
        copies = {rank: each[name] for rank, each in by_rank.items() if name in each}
        before, now = {each["before"] for each in copies.values()}, {each["now"] for each in copies.values()}
        is_complete = all(each["ranks"] == len(copies) for each in copies.values())
        if not is_complete or len(before) > 1 or None in before or (len(now) == 1 and None not in now):
            continue
        if (
            all(each["is_recent"] for each in copies.values())
            and len({each["sizes"] for each in copies.values()}) == 1
        ):
            # A rank that has failed may be half way through an edit.
            sources[name] = min(copies, key=lambda rank: (rank in failed, rank))
        elif len(now - {None}) > 1:
            sources[name] = None
    return sources
