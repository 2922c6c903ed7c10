"""The thread through which a rank hears of a failure, while its own thread may be waiting in a collective."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from .._compat import distributed
from ..distributed import GRACE, RankAgreement, calls, poll
from ..distributed.deadlines import THREAD_NAME, Task
from ..distributed.protocol import POLLS_A_SECOND, RankFailedError
from ..errors import RankError
from . import journal
from .failures import Phase
from .journal import Collective, Journal

_PAUSE = 0.02


class Outcome(NamedTuple):
    agreement: RankAgreement  # For the rest of the recovery.
    first_rank: int  # The one that sounded the alarm.
    unmatched: list[Collective]  # Some ranks have started these, and others may not have.
    is_ahead: bool  # This rank has started some of them, so it will get a dummy's values.
    groups: set[str]  # Those on which any rank has started a collective.


class Alarm:
    """When any rank sounds it, the block's meetings are off, each rank stops its journal, and all compare theirs."""

    def __init__(self, meetings: RankAgreement, noted: Journal, phase: Callable[[], Phase]) -> None:
        self._meetings, self._timeout = meetings, meetings.timeout
        self._journal, self._phase, self._call = noted, phase, calls.current()[-1]
        self._store = distributed.shared_store(f"alarms/{meetings.call}")
        self._woken, self._reason, self._patience = threading.Event(), "", meetings.timeout
        self._task = Task(self._run, start=False)

    def start(self) -> None:
        self._task.start()

    def sound(self, reason: str, patience: float) -> None:
        """`patience` is how many seconds the other ranks have to answer."""
        if not self._reason:
            self._patience, self._reason = patience, reason
        self._woken.set()

    def give_up(self, reason: str) -> None:
        """Keep the other ranks from waiting for this one, which takes no part in a recovery."""
        Task(lambda: self._store.set("lost", reason)).wait(GRACE)

    def close(self) -> None:
        self._woken.set()
        self._task.wait(GRACE)

    def outcome(self) -> Outcome:
        """Wait until the ranks have compared their journals. This rank must have sounded the alarm."""
        complaint = f"The other ranks did not answer within the timeout of {self._timeout:g} s."
        found = self._task.result_within(self._patience + 5 * GRACE, complaint)
        assert found is not None
        return found

    def _run(self) -> Outcome | None:
        if threading.current_thread().name != THREAD_NAME:  # A task runs in place where no thread can start.
            raise RankError("No thread could be started to listen for the other ranks.")
        while not self._woken.wait(max(_PAUSE, len(self._meetings.ranks) / POLLS_A_SECOND)):
            if self._phase() is Phase.ENDED:
                return None
            # After a failure that follows the update, the others finish theirs first.
            if self._store.check(["first"]) and (self._phase() is Phase.UPDATED or self._store.check(["now"])):
                return self._compare()
        if not self._reason:
            return None
        self._store.compare_set("first", "", str(self._meetings.rank))
        if self._phase() is not Phase.UPDATED:
            self._store.set("now", "1")
        self._meetings.leave(self._reason)
        calls.give_up(self._call, self._reason)
        return self._compare()

    def _compare(self) -> Outcome:
        self._journal.is_stopped = True
        poll(lambda: not self._journal.is_in_a_batch, self._timeout)
        started = self._journal.collectives()
        agreement = RankAgreement(self._meetings.ranks, self._timeout, "the recovery of a step", channel="recovery/")
        latest = journal.latest(started)
        matched = agreement.agree(
            "count", latest, journal.count_matched, seconds=self._patience, while_waiting=self._look
        )
        # With the last that matched: a rank may have counted it, and then have failed to start it.
        own = [each for each in started if each["number"] >= matched[each["sequence"]] - 1]
        is_ahead = any(each["number"] >= matched[each["sequence"]] for each in own)
        first_rank = int(self._store.get("first"))
        unmatched = agreement.agree("compare", own, journal.merge)
        if agreement.rank == agreement.ranks[0]:
            self._store.delete_key("first")
            self._store.delete_key("now")
        groups = {sequence.rpartition("/")[0] for sequence in matched}
        return Outcome(agreement, first_rank, unmatched, is_ahead, groups)

    def _look(self) -> None:
        if self._store.check(["lost"]):
            raise RankFailedError(self._store.get("lost").decode(errors="replace"))
