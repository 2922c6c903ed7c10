"""Starting, with tensors of no meaning, the collectives in which other ranks wait for this one."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from .._compat import HOST, distributed, process_groups
from ..distributed import collectives, streams
from ..memory import parked
from .journal import Collective

# A small message may be a length, an index or a pickle, so it gets zeros of its own. Large ones share their memory.
_SMALL = 2**20


class Dummies:
    """This rank's part in the unmatched collectives."""

    def __init__(self, unmatched: list[Collective], started: list[Collective], timeout: float) -> None:
        groups = {collectives.name_of(group): group for group in process_groups.all_groups()}
        counts, self._timeout = Counter(each["sequence"] for each in started), timeout
        self._missing: list[tuple[dist.ProcessGroup, int, process_groups.Signature]] = []
        for each in unmatched:
            group = groups.get(each["group"])
            takes_part = group is not None and (each["peers"] is None or group.rank() in each["peers"][:2])
            if group is not None and takes_part and each["number"] >= counts[each["sequence"]]:
                made = {int(rank): signature for rank, signature in each["made"].items()}
                self._missing.append(
                    (group, each["batch"], process_groups.counterpart(made, group.rank(), group.size()))
                )
        self._works: list[dist.Work | None] = []
        self._shared: dict[tuple[str, bool], torch.Tensor] = {}

    def start(self, *, in_host_memory: bool = False) -> None:
        """Start them all, and wait for none. It starts none unless there is memory for all."""
        sizes: dict[tuple[str, bool], int] = {}
        for _, _, signature in self._missing:
            process_groups.arguments_for(signature, partial(_note_size, sizes))
        allocate = partial(_zeros, in_host_memory=in_host_memory)
        shared = {key: allocate(nbytes, key[0]) for key, nbytes in sizes.items()}

        def make(shape: Sequence[int], dtype: torch.dtype, device: str, is_written: bool) -> torch.Tensor:
            nbytes = math.prod(shape) * dtype.itemsize
            memory = shared[device, is_written][:nbytes] if nbytes > _SMALL else allocate(nbytes, device)
            return memory.view(dtype).view(shape) if nbytes else torch.empty(shape, dtype=dtype, device=device)

        calls: list[partial[dist.Work]] = []
        for (group, batch), run in itertools.groupby(self._missing, key=lambda each: each[:2]):
            run_calls = []
            for _, _, signature in run:
                args, kwargs = process_groups.arguments_for(signature, make)
                run_calls.append(partial(getattr(group, signature["method"]), *args, **kwargs))
            calls += [partial(_start_batch, group, run_calls)] if batch else run_calls
        self._shared, self._missing = shared, []
        if calls:  # NCCL may wait for its peers in a launch.
            streams.task(lambda: self._works.extend(call() for call in calls)).result_within(self._timeout, self._late)

    def finish(self) -> None:
        if self._works:
            streams.task(lambda: [work.wait() for work in filter(None, self._works)]).result_within(
                self._timeout, self._late
            )
        self._works, self._shared = [], {}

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
