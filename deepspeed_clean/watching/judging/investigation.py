"""The investigation that follows a rise: is it real, what is it, where is it allocated, and who holds it?

It runs as a generator over some steps. It is sent each change of phase, and None when a step has ended.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeVar

import psutil

from ..._compat import autograd
from ...reports import Phase
from ..evidence import holders, storages
from ..evidence.batches import Batches
from ..evidence.sampling import Sample, Sampler
from ..evidence.storages import StorageSet
from .causes import Cause, Kind
from .comparison import INTERVALS, LEAST, Comparison, HeapSnapshot
from .trend import Window

_TRACED_STEPS = 8
_TRACED_PHASES = 40  # Each costs a search of the heap.
_CONTAINER_STEPS = 4
_NOTABLE_PLANS = 512 * 2**10  # Bytes per step. Less is usual whenever shapes vary.
# The search for a container stops training for up to seconds. Usual growth is worth that only once it has added up.
_WORTH_A_SEARCH = 256 * 2**20
_COUNTERS = {"device": "allocated", "pinned": "pinned", "host": "heap"}


class PhaseChange(NamedTuple):
    ended: Phase
    started: Phase


_Result = TypeVar("_Result")
Waiting = Generator[None, PhaseChange | None, _Result]


class Investigation:
    def __init__(self, interval: int, sampler: Sampler, batches: Batches, first: Sample) -> None:
        """`first` is the earliest sample of the run."""
        self.comparison = Comparison(interval)
        self.is_hurried = False  # Training has ended, so it must conclude from what it has.
        self._interval, self._sampler, self._batches, self._first = interval, sampler, batches, first
        self._births: dict[int, Phase] = {}
        self._added: dict[str, Counter[Phase]] = defaultdict(Counter)  # By counter, what each phase has added.

    def run(self) -> Waiting[list[Cause]]:
        comparison, now = self.comparison, self._read()
        self._take_snapshot(Window(1, now, now))
        for _ in range(INTERVALS):
            self._take_snapshot((yield from self._wait()))
            if comparison.rules_out_growth():
                return []
        causes = (yield from self._tensors()) if comparison.keeps_tensors() else []
        if comparison.keeps_graphs():
            causes += self._graphs()
        # Kept tensors and graphs come with objects and padding, which would look like a second cause.
        explained = sum(cause.per_step for cause in causes)
        return [*causes, *self._growing_tensors(), *(yield from self._unexplained(explained))]

    def _read(self) -> Sample:
        return self._sampler.exact_sample(self._batches.graphs)

    def _take_snapshot(self, window: Window) -> None:
        before, tensors = self._read(), storages.all_tensors()
        snapshot = HeapSnapshot(
            before=before,
            storages=storages.take(tensors),
            after=self._read(),
            window=window,
            node=autograd.next_node_number(),
            shapes=self._batches.shapes,
            records=self._batches.records,
            mapped=self._sampler.mapped,
            cached=psutil.virtual_memory().cached,
        )
        self.comparison.add(snapshot, tensors)

    def _wait(self) -> Waiting[Window]:
        """Let an interval pass. Phases are told apart in its first steps, and around checkpoints."""
        last, window, steps = self._read(), None, 0
        while window is None or steps < self._interval:
            if (change := (yield)) is None:
                steps += 1
                if steps % max(self._interval // _TRACED_STEPS, 1) == 0:
                    latest = Window(1, now := self._read(), now)
                    window = latest if window is None else window.joined(latest)
            elif steps < _TRACED_STEPS or "checkpoint" in change:
                before, last = last, self._read()
                if steps < _TRACED_STEPS or change.ended == "checkpoint":
                    for counter, earlier, later in zip(Sample._fields, before, last, strict=True):
                        self._added[counter][change.ended] += later - earlier
        return window

    def _phase_of(self, counter: str) -> Phase | None:
        """Return the one phase that adds about as much as a whole step. There is none if activations hide it."""
        added = self._added[counter].copy()
        if added.pop("checkpoint", 0) > self.comparison.growth(counter) / 2 > 0:
            return "checkpoint"
        total = added.total()
        return next((phase for phase, nbytes in added.items() if total / 2 < nbytes < total * 1.5), None)

    def _cause(self, kind: Kind, counter: str, per_step: float, holder: str | None, phase: Phase | None) -> Cause:
        trace = counter, per_step, self._interval
        return Cause(kind, per_step, counter == "allocated", phase or self._phase_of(counter), holder, trace=trace)

    def _trace_births(self, per_step: float) -> Waiting[StorageSet]:
        """List the storages after each phase, until enough of what was born in one has lasted for two more steps."""
        known, budget = self.comparison.snapshots[-1].storages, _TRACED_PHASES
        steps: list[StorageSet] = [{}]
        lasting: StorageSet = {}
        while len(steps) <= _TRACED_STEPS and storages.size(lasting) < per_step / 2 and not self.is_hurried:
            if (change := (yield)) is None:
                steps.append({})
                lasting = storages.alive({key: entry for born in steps[:-3] for key, entry in born.items()})
            elif budget:
                budget -= 1
                earlier, known = known, storages.take()
                born = storages.without(known, earlier)
                steps[-1].update(born)
                self._births.update(dict.fromkeys(born, change.ended))
        return lasting

    def _tensors(self) -> Waiting[list[Cause]]:
        expected = storages.training_state()
        first, second = (storages.without(snapshot.left, expected) for snapshot in self.comparison.snapshots[2:])
        if not first or not second:
            return []
        traced = yield from self._trace_births(storages.size(first | second) / (2 * self._interval))
        causes = []
        for source, held in holders.for_storages(storages.alive(first | second | traced)).items():
            if held.keys().isdisjoint(first) or held.keys().isdisjoint(second):  # It grew only once.
                continue
            left = storages.without(held, traced)
            phases: Counter[Phase] = Counter()
            for key in held.keys() & traced.keys():
                phases[self._births[key]] += held[key].nbytes
            kind = Kind.GARBAGE if source.is_garbage else Kind.TENSORS
            if all(entry.role == "gathered_parameters" for entry in left.values()):
                kind = Kind.GATHERED
            counter = _COUNTERS[max(left.values(), key=lambda entry: entry.nbytes).place]
            phase = max(phases, key=phases.__getitem__, default=None)
            causes.append(self._cause(kind, counter, storages.size(left) / (2 * self._interval), source.path, phase))
        return causes

    def _graphs(self) -> Iterator[Cause]:
        start, end = self.comparison.snapshots[0], self.comparison.snapshots[2]
        graphs_per_step = (end.after.graphs - start.after.graphs) / (2 * self._interval)
        for source, (host, gpu) in holders.for_graphs(range(start.node, end.node)).items():
            kind, per_step = Kind.GARBAGE if source.is_garbage else Kind.GRAPHS, (host + gpu) / (2 * self._interval)
            # Only graphs that end in the engine's output are counted.
            counter, rate = (
                ("graphs", graphs_per_step) if graphs_per_step > 0 else ("heap", host / (2 * self._interval))
            )
            trace = counter, rate, self._interval
            if kind is Kind.GRAPHS or not gc.isenabled() or per_step >= LEAST["heap"][0]:
                yield Cause(kind, per_step, gpu > host, "forward", source.path, trace=trace)

    def _growing_tensors(self) -> Iterator[Cause]:
        for place, counter in _COUNTERS.items():
            if per_step := self.comparison.growing_tensors(counter):
                young = storages.without(storages.take(), self.comparison.snapshots[-2].storages)
                groups = holders.for_storages({key: entry for key, entry in young.items() if entry.place == place})
                main = max(groups, key=lambda source: storages.size(groups[source]), default=None)
                yield self._cause(Kind.GROWING_TENSOR, counter, per_step, main and main.path, None)

    def _unexplained(self, explained: float) -> Waiting[list[Cause]]:
        rates = {counter: self.comparison.unexplained(counter) for counter in LEAST}
        rates = {
            counter: rate for counter, rate in rates.items() if rate > (0 if counter == "files" else 2 * explained)
        }
        kinds = {"allocated": Kind.NATIVE_TENSORS, "files": Kind.PAGE_CACHE}
        causes = [self._cause(kinds[name], name, rates[name], None, None) for name in kinds if name in rates]
        # Python's small objects show only in resident memory.
        if (counter := next((name for name in ("heap", "anonymous") if name in rates), None)) is not None:
            follows_shapes = self.comparison.follows_new_shapes(rates[counter])
            is_usual = follows_shapes and rates[counter] < _NOTABLE_PLANS
            grown = getattr(self.comparison.snapshots[-1].before, counter) - getattr(self._first, counter)
            if is_usual and grown < _WORTH_A_SEARCH:
                return causes
            holder, phase = yield from self._container(rates[counter])
            kind = Kind.HEAP if holder or counter == "heap" else Kind.HEAP_GAPS
            if holder is None and follows_shapes:
                if is_usual:
                    return causes
                kind = Kind.SHAPE_CACHE
            causes.append(self._cause(kind, counter, rates[counter], holder, phase))
        return causes

    def _container(self, per_step: float) -> Waiting[tuple[str | None, Phase | None]]:
        """Return the holder of a container that explains much of the growth, and the phase in which it is filled."""
        lengths = holders.container_lengths()
        yield from self._steps(_CONTAINER_STEPS)
        container, nbytes = holders.fastest_growing(lengths)
        if nbytes < per_step * _CONTAINER_STEPS / 4:
            return None, None
        holder, length, steps = holders.for_object(container).path, len(container), 0
        while steps < _CONTAINER_STEPS and not self.is_hurried:
            if (change := (yield)) is None:
                steps += 1
            elif len(container) > length:
                return holder, change.ended
        return holder, None

    def _steps(self, count: int) -> Waiting[None]:
        while count and not self.is_hurried:
            count -= (yield) is None
