"""Collectives that have a deadline, and that leave their process group in step when a rank drops out.

A rank that fails in a series of all-gathers starts one more, with a flag set in its row. Every rank stops after that
one, so all have started equally many. A rank that times out queues the same one behind the late one, and the group is
in step again whenever the slow rank resumes. What is still uneven after that is made up at the next call.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from .._compat import HOST, distributed
from ..errors import RankError
from . import streams
from .agreement import RankAgreement
from .deadlines import GRACE, Task, log, poll
from .protocol import LONGEST_REASON

_FLAG_BYTES = 16  # At the end of each row. One would do, but NCCL is faster on aligned rows.
_LONGEST_PAUSE = 0.001


class StoppedError(RankError):
    """Another rank has set its flag."""


class GroupState(TypedDict):
    issued: int | None
    is_broken: bool
    owed: Sequence[int] | None  # The numbers of our first and last unfinished all-gather, and the size of their rows.


@dataclass
class _Unfinished:
    works: list[dist.Work]
    last_number: int
    row_bytes: int


_unfinished: weakref.WeakKeyDictionary[dist.ProcessGroup, _Unfinished] = weakref.WeakKeyDictionary()
_broken: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def members(group: dist.ProcessGroup) -> list[int] | None:
    """Return the group's global ranks.

    A destroyed group of all ranks stands for those of the world that replaced it.
    """
    if distributed.is_alive(group):
        return dist.get_process_group_ranks(group)
    is_replaced = dist.is_initialized() and (group.size(), group.rank()) == (dist.get_world_size(), dist.get_rank())
    return list(range(group.size())) if is_replaced else None


def ranks_in(groups: Iterable[dist.ProcessGroup], advice: str = "") -> list[int]:
    """Return the global ranks of the groups among which weights are divided, and raise if one has been destroyed."""
    found = list(map(members, groups))
    if None in found:
        raise RankError(
            "The weights are divided among ranks whose process group has been destroyed. Nothing was changed. "
            f"Call init_process_group() again on every rank, and repeat this call{advice}."
        )
    return [rank for ranks in found for rank in ranks or ()]


def name_of(group: dist.ProcessGroup) -> str:
    """Return a name that is the same on all of the group's ranks.

    Disjoint groups can share a `group_name`, and so can those of an earlier world.
    """
    return f"{group.group_name}/{dist.get_global_rank(group, 0) if distributed.is_alive(group) else 'destroyed'}"


def state_of(group: dist.ProcessGroup) -> GroupState:
    if not distributed.is_alive(group):
        return GroupState(issued=None, is_broken=True, owed=None)
    owed = None
    if (record := _unfinished.get(group)) and (running := sum(not work.is_completed() for work in record.works)):
        owed = (record.last_number - running + 1, record.last_number, record.row_bytes)
    return GroupState(issued=distributed.operations_issued(group), is_broken=group in _broken, owed=owed)


def are_even(states: Sequence[GroupState]) -> bool:
    """Return whether a group's next collective will be the same one on each of its ranks."""
    return all(state["issued"] == states[0]["issued"] and not state["is_broken"] for state in states)


def are_running(groups: Collection[dist.ProcessGroup]) -> bool:
    """Return whether a collective is known to be unfinished on the host. On a GPU, a synchronize tells."""
    alive = list(filter(distributed.is_alive, groups))
    return any(state_of(group)["owed"] for group in alive) or distributed.has_running_gloo_collective(alive)


def has_left_any_running() -> bool:
    for group in [group for group in _unfinished if not state_of(group)["owed"]]:
        del _unfinished[group]  # The works keep their buffers.
    return bool(_unfinished)


def catch_up(group: dist.ProcessGroup, owed: Sequence[int], timeout: float) -> None:
    """Start the all-gathers of an abandoned series that another rank has started and this one has not."""
    first, last, row_bytes = owed
    issued = state_of(group)["issued"]
    if issued is not None and first - 1 <= issued < last:
        Series(group, row_bytes - _FLAG_BYTES, last - issued, timeout).send_flags()


def broadcast(messages: Sequence[tuple[torch.Tensor, int, dist.ProcessGroup]], timeout: float) -> None:
    """Needs every rank of each group. Each message is a contiguous tensor, its source's global rank and a group."""
    works: list[dist.Work] = []

    def start_the_rest() -> None:
        for tensor, source, group in messages[len(works) :]:
            with distributed.watchdog_delayed(group, timeout):
                works.append(dist.broadcast(tensor.view(-1).view(torch.uint8), source, group, async_op=True))

    if not messages:
        return
    log("waiting for %d broadcasts", len(messages))
    # NCCL may wait for its peers here, and no interrupt stops it half way.
    streams.task(start_the_rest).result_within(timeout, _late(timeout))
    for work in works:
        _wait(work, timeout)


def check_in_step(agreement: RankAgreement, groups: Iterable[dist.ProcessGroup], advice: str = "") -> None:
    """Needs every rank of the agreement. Raises on all, unless each of these groups can carry its next collective.

    Gloo closes its connections after a timeout, which only a collective shows. Its barrier also waits for all earlier
    work. NCCL ends the process instead, so there it is enough that the ranks have started equally many.
    """
    if agreement.is_alone:
        return
    alive = sorted(filter(distributed.is_alive, groups := set(groups)), key=name_of)
    probed, works = list(filter(distributed.is_gloo, alive)), list[dist.Work]()
    problem = None if len(alive) == len(groups) else "it has been destroyed"

    def start_the_rest() -> None:  # In one go, and on all ranks or none: an interrupt must not break a sound group.
        works.extend(map(dist.ProcessGroup.barrier, probed[len(works) :]))

    if agreement.commit("probe", problem, start_the_rest, "A process group has failed."):
        try:
            for work in works:
                _wait(work, agreement.timeout)
        except RuntimeError as error:
            problem = str(error)
    counts = {name_of(group): distributed.operations_issued(group) for group in alive if group not in probed}
    if found := agreement.agree("probed", (problem, counts), _first_problem, seconds=agreement.timeout):
        raise RankError(f"A process group can no longer be used: {found}. {advice}".strip())


def _first_problem(messages: Mapping[int, tuple[str | None, dict[str, int | None]]]) -> str | None:
    seen: dict[str, int | None] = {}
    for problem, counts in messages.values():
        if problem:
            return problem[:LONGEST_REASON].rstrip(".")
        if any(seen.setdefault(name, count) != count for name, count in counts.items()):
            return "its ranks have started different numbers of collectives"
    return None


def _late(timeout: float) -> str:
    return f"Another rank stopped answering for longer than the timeout of {timeout:g} s."


def _wait(work: dist.Work, timeout: float) -> None:
    # With a timeout of its own, NCCL's `wait` would abort the communicator, and block the current stream first.
    if not poll(work.is_completed, timeout, longest=_LONGEST_PAUSE):
        raise RankError(_late(timeout))
    work.wait()


class Series:
    """A known number of all-gathers on one group, each of `width` bytes from every rank, through one buffer."""

    def __init__(self, group: dist.ProcessGroup, width: int, count: int, timeout: float, private: bool = False):
        """A private series runs on a gloo group of its own, which `connect` makes."""
        self.group, self.count, self._timeout = group, count, timeout
        self._through: Any = None if private else group
        device = HOST if private else distributed.device_of(group)
        row_bytes = width + -width % _FLAG_BYTES + _FLAG_BYTES
        self.rows = torch.empty(group.size(), row_bytes, dtype=torch.uint8, device=device)
        self._flagged_row = torch.empty_like(self.rows[0])  # Made now: later the GPU may be blocked, or full.
        self.rows[:, -1], self._flagged_row[-1] = 0, 1
        self._works: list[dist.Work] = []  # Those that have been started, and not yet looked at.
        self._launching = threading.RLock()
        self._first_number = None if private else distributed.operations_issued(group)
        self._launched, self._has_ended = 0, False

    def connect(self, call: str) -> None:
        """Needs every rank of the group. `call` is an id that they share."""
        if self._through is None:
            store = distributed.shared_store(f"{call}/{name_of(self.group)}")
            arguments = (store, self.group.rank(), self.group.size(), self._timeout)
            log("connecting a gloo group for the gather")
            task = Task(lambda: distributed.connect_privately(*arguments))
            self._through = task.result_within(self._timeout, _late(self._timeout))

    @property
    def has_more(self) -> bool:
        return self._launched < self.count

    def start(self) -> None:
        """Needs every rank of the group. Begins to send this rank's row, and to fill the others."""
        log("starting all-gather %d of %d", self._launched + 1, self.count)
        self._run(lambda: self._launch(self.rows[self.group.rank()]), self._timeout)

    def wait(self) -> None:
        """Wait until the rows have been filled."""
        log("waiting for all-gather %d of %d", self._launched, self.count)
        self._complete(self._timeout)

    def send_flags(self) -> None:
        """Start all of the series at once, and wait for none."""
        for _ in range(self.count):
            self._run(lambda: self._launch(self._flagged_row), self._timeout)

    def abandon(self) -> None:
        """Make the other ranks stop too. It waits only briefly, and the caller has an error of its own to raise."""
        with contextlib.suppress(RuntimeError):
            self._run(self._end, 2 * GRACE)
        if self._through is not self.group:  # A gloo group's destructor waits for its collectives.
            held, self._through = [self._through, *self._works], None
            self._works.clear()
            Task(held.clear)

    def _end(self) -> None:
        with self._launching:
            with contextlib.suppress(RankError):
                if self._works:  # It may bring another rank's flag.
                    self._complete(GRACE / 2)
            if self._through is not None and not self._has_ended and self._started() < self.count:
                self._launch(self._flagged_row)
                poll(self._works[-1].is_completed, GRACE / 2)
            self._has_ended = True

    def _run(self, action: Callable[[], object], timeout: float) -> None:
        if self.rows.is_cpu or self._launched:
            action()
        else:  # NCCL connects to its peers in the first collective of a size, and blocks meanwhile.
            streams.task(action).result_within(timeout, _late(timeout))

    def _started(self) -> int:
        """Return how many of the all-gathers have been started.

        The backend's count holds even if an interrupt came between the launch and our own note of it.
        """
        if self._first_number is None:
            return self._launched
        return (distributed.operations_issued(self.group) or 0) - self._first_number

    def _launch(self, row: torch.Tensor) -> None:
        is_shared = self._through is self.group
        patience = distributed.watchdog_delayed(self.group, self._timeout) if is_shared else contextlib.nullcontext()
        with self._launching, patience:
            if self._has_ended:  # Given up on, before this thread got here.
                return
            self._works.append(distributed.start_all_gather(self.rows.view(-1), row, self._through))
            self._launched += 1
            if is_shared and (number := distributed.operations_issued(self.group)) is not None:
                _unfinished[self.group] = _Unfinished(self._works, number, len(row))

    def _complete(self, timeout: float) -> None:
        try:
            _wait(self._works[-1], timeout)
        except RankError:
            raise
        except RuntimeError as error:
            self._has_ended = True
            _broken.add(self.group)
            raise RankError(f"The connection to another rank failed: {error}") from error
        self._works.clear()
        if stopped := [rank for rank, flag in enumerate(self.rows[:, -1].tolist()) if flag]:
            self._has_ended = True
            raise StoppedError(f"Rank(s) {stopped} of the process group stopped the gather.")
