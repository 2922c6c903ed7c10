"""The collectives that this rank has started in a block, and what other ranks need to know of them."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypedDict

import torch.distributed as dist

from .._compat import process_groups, pytorch
from .._compat.pytorch.process_groups import Signature
from ..distributed import collectives
from ..distributed.deadlines import THREAD_NAME
from ..distributed.protocol import RankFailedError
from .failures import MisuseError


class StoppedError(RankFailedError):
    """It unwinds a rank's step after a rank has failed. The block raises `StepFailedError` in its place."""

    def __init__(self) -> None:
        super().__init__("This step has failed on a rank, and is being undone.")


class _Entry(NamedTuple):
    group: dist.ProcessGroup
    method: str
    arguments: list[object]
    keywords: tuple[str, ...]
    batch: int  # Coalesced collectives share a number, and the others have 0.


class Collective(TypedDict):
    """One call, as the other ranks learn of it."""

    group: str
    peers: tuple[int, int, int] | None  # The sender, the receiver and the tag. None: the whole group takes part.
    sequence: str  # The same on the ranks that take part, which start its calls in one order.
    number: int  # In that sequence.
    size: int  # How many ranks take part.
    batch: int
    made: dict[str, Signature]  # By rank in the group.


class Journal:
    """Notes each collective before it starts. Once stopped, it lets no more start, except to finish a batch."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._transfers: list[object] = []  # Gloo cancels a send or a receive whose handle is dropped.
        self._thread, self._batches = threading.get_ident(), 0
        self._open_batch: tuple[dist.ProcessGroup, object] | None = None
        self.is_stopped = False

    def keep(self, wrap: Callable[[str, Callable[..., object]], None]) -> None:
        """Note collectives, through a function that wraps a method of `ProcessGroup`."""
        for method in process_groups.METHODS:
            wrap(method, partial(self._start, method))
        wrap(process_groups.RECEIVES_FROM_ANY, self._receive_from_any)
        wrap(process_groups.STARTS_BATCH, self._start_batch)
        wrap(process_groups.ENDS_BATCH, self._end_batch)

    @property
    def is_in_a_batch(self) -> bool:
        return self._open_batch is not None

    def _is_the_steps(self) -> bool:
        """Return whether the block's code is running, and not a thread of the user's with collectives of its own."""
        thread = threading.current_thread()
        return thread.ident == self._thread or thread.name == THREAD_NAME or pytorch.is_backward_running()

    def _start(
        self,
        method: str,
        original: Callable[..., object],
        group: dist.ProcessGroup,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if not self._is_the_steps():
            return original(group, *args, **kwargs)
        arguments = process_groups.without_values((*args, *kwargs.values()))
        entry = _Entry(group, method, arguments, tuple(kwargs), self._batches if self._open_batch else 0)
        started: list[object] = []
        try:
            # In this order no call can start unseen by a thread that stops the journal, and then reads it.
            self._entries.append(entry)
            if self.is_stopped and not self.is_in_a_batch:
                raise StoppedError
            # Python handles Ctrl-C between bytecodes, and none runs between the call and the note of it.
            started.extend(map(partial.__call__, [partial(original, group, *args, **kwargs)]))
        except BaseException:
            if not started:
                self._entries = [each for each in self._entries if each is not entry]
            raise
        if method in ("send", "recv"):
            self._transfers += started
        return started[0]

    def _receive_from_any(self, original: Callable[..., object], /, *args: object) -> object:
        if self._is_the_steps():
            raise MisuseError("Inside recoverable(), recv() needs a source: after a failure, some rank has to send.")
        return original(*args)

    def _start_batch(self, original: Callable[..., object], group: dist.ProcessGroup, device: object) -> object:
        if not self._is_the_steps():
            return original(group, device)
        self._open_batch, self._batches = (group, device), self._batches + 1
        try:
            if self.is_stopped:
                raise StoppedError
            return original(group, device)
        except Exception:
            self._open_batch = None
            raise

    def _end_batch(self, original: Callable[..., object], group: dist.ProcessGroup, device: object) -> object:
        if self._is_the_steps():
            self._open_batch = None
        return original(group, device)

    def close_batch(self) -> None:
        """End the batch that an exception has left open."""
        process_groups.forget_deferred()
        if self._open_batch is not None:
            group, device = self._open_batch
            getattr(group, process_groups.ENDS_BATCH)(device)

    def collectives(self) -> list[Collective]:
        entries, counts, found = list(self._entries), Counter[str](), list[Collective]()
        names = {group: collectives.name_of(group) for group in {entry.group for entry in entries}}
        for group, method, arguments, keywords, batch in entries:
            signature = process_groups.signature_of(method, arguments, keywords)
            peers = process_groups.peers_in(signature, group.rank())
            sequence = f"{names[group]}/{peers}"
            found.append(
                Collective(
                    group=names[group],
                    peers=peers,
                    sequence=sequence,
                    number=counts[sequence],
                    size=group.size() if peers is None else 2,
                    batch=batch,
                    made={str(group.rank()): signature},
                )
            )
            counts[sequence] += 1
        return found


def latest(started: list[Collective]) -> list[Collective]:
    """Return the last call of each sequence, without its arguments."""
    return list({each["sequence"]: Collective({**each, "made": {}}) for each in started}.values())


def count_matched(latest_by_rank: Mapping[int, list[Collective]]) -> dict[str, int]:
    """Return how many calls of each sequence all of its ranks have started."""
    counts: dict[str, list[int]] = {}
    for each in (each for found in latest_by_rank.values() for each in found):
        counts.setdefault(each["sequence"], []).append(each["number"] + 1)
    sizes = {each["sequence"]: each["size"] for found in latest_by_rank.values() for each in found}
    return {sequence: min(found) if len(found) == sizes[sequence] else 0 for sequence, found in counts.items()}


def merge(unmatched_by_rank: Mapping[int, list[Collective]]) -> list[Collective]:
    """Return each call once, in the order of the rank that has come furthest."""
    merged: dict[tuple[str, int], Collective] = {}
    for each in (each for found in sorted(unmatched_by_rank.values(), key=len, reverse=True) for each in found):
        first = merged.setdefault((each["sequence"], each["number"]), each)
        if all(map(process_groups.differs_by_rank, each["made"].values())):
            first["made"].update(each["made"])
    return list(merged.values())
