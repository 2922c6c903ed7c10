"""Starting, with tensors of no meaning, the collectives in which other ranks wait for this one."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._compat import HOST, distributed, process_groups
from ..distributed import collectives, streams
from ..memory import parked
from .journal import Collective

# A small message may be a length, an index or a pickle, so it gets zeros of its own. Large ones share their memory.
_SMALL = 2**20


class _Missing(NamedTuple):
    group: dist.ProcessGroup
    batch: int
    signature: process_groups.Signature


class Dummies:
    """This rank's part in the unmatched collectives."""

    def __init__(self, unmatched: list[Collective], started: list[Collective], timeout: float) -> None:
        groups = {collectives.name_of(group): group for group in process_groups.all_groups()}
        counts, self._timeout = Counter(each["sequence"] for each in started), timeout
        self._missing: list[_Missing] = []
        for each in unmatched:
            group = groups.get(each["group"])
            if group is None or (each["peers"] is not None and group.rank() not in each["peers"][:2]):
                continue
            if each["number"] >= counts[each["sequence"]]:
                made = {int(rank): signature for rank, signature in each["made"].items()}
                self._missing.append(
                    _Missing(group, each["batch"], process_groups.counterpart(made, group.rank(), group.size()))
                )
        self._works: list[dist.Work | None] = []

    def start(self, *, in_host_memory: bool = False) -> None:
        """Start them all, and wait for none. After an error, another call starts the rest."""
        sizes: dict[tuple[str, bool], int] = {}
        for _, _, signature in self._missing:
            process_groups.arguments_for(signature, partial(_note_size, sizes))
        allocate = partial(_zeros, in_host_memory=in_host_memory)
        shared = {key: allocate(nbytes, key[0]) for key, nbytes in sizes.items()}

        def make(shape: Sequence[int], dtype: torch.dtype, device: str, is_written: bool) -> torch.Tensor:
            nbytes = math.prod(shape) * dtype.itemsize
            memory = shared[device, is_written][:nbytes] if nbytes > _SMALL else allocate(nbytes, device)
            return memory.view(dtype).view(shape) if nbytes else torch.empty(shape, dtype=dtype, device=device)

        # Coalesced collectives start together, and each other one by itself.
        runs = itertools.groupby(
            enumerate(self._missing), key=lambda entry: (entry[1].batch or -entry[0], entry[1].group)
        )
        batches = [[(each, *process_groups.arguments_for(each.signature, make)) for _, each in run] for _, run in runs]

        def start_all() -> None:
            for batch in batches:
                calls = [
                    partial(getattr(each.group, each.signature["method"]), *args, **kwargs)
                    for each, args, kwargs in batch
                ]
                self._works.append(_start_batch(batch[0][0].group, calls) if batch[0][0].batch else calls[0]())
                del self._missing[: len(batch)]

        if batches:  # NCCL may wait for its peers in a launch.
            streams.task(start_all).result_within(self._timeout, self._late)

    def finish(self) -> None:
        if self._works:
            streams.task(lambda: [work.wait() for work in filter(None, self._works)]).result_within(
                self._timeout, self._late
            )
        self._works.clear()

    @property
    def _late(self) -> str:
        return f"The collectives of a failed step did not end within the timeout of {self._timeout:g} s."


def _note_size(
    sizes: dict[tuple[str, bool], int], shape: Sequence[int], dtype: torch.dtype, device: str, is_written: bool
) -> torch.Tensor:
    if (nbytes := math.prod(shape) * dtype.itemsize) > _SMALL:
        sizes[device, is_written] = max(sizes.get((device, is_written), 0), nbytes)
    return torch.empty(0, device="meta")


def _zeros(nbytes: int, device: str, *, in_host_memory: bool) -> torch.Tensor:
    if in_host_memory and device != HOST.type:
        return parked.seen_from_gpu(torch.zeros(max(nbytes, 1), dtype=torch.uint8, device=HOST, pin_memory=True))[
            :nbytes
        ]
    return torch.zeros(nbytes, dtype=torch.uint8, device=device)


def _start_batch(group: dist.ProcessGroup, calls: list[partial[dist.Work]]) -> dist.Work:
    device = distributed.device_of(group)
    getattr(group, process_groups.STARTS_BATCH)(device)
    for call in calls:
        call()
    return getattr(group, process_groups.ENDS_BATCH)(device)  # type: ignore[no-any-return]
