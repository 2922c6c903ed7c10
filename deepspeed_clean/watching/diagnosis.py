"""One rank's diagnosis of one engine, from the events of its training loop. It keeps no engine alive."""

from collections import deque
from collections.abc import Hashable
from itertools import pairwise

from .._compat import methods
from ..distributed import hosts
from ..engine.view import Engine
from ..memory import available
from ..reports import Finding, Phase, WatchReport, format_bytes
from ..reports.watch import verdict_of
from .evidence import holders, storages
from .evidence.batches import Batches
from .evidence.peaks import Peaks
from .evidence.sampling import Device, Sample, Sampler, Timeline
from .judging.causes import Cause, Kind
from .judging.comparison import KIB, MIB
from .judging.gathered import Gathered
from .judging.growth import SMALLEST, CacheGrowth, Growth
from .judging.investigation import PhaseChange
from .remedies import Remedies

_WARM_UP = 2  # Steps in which optimizer state, buckets and ZeRO-3's trace are made.
_ACTIVATION_SHARE = 0.05  # Of the peak. Smaller activations cannot waste enough to be worth a cure.

_LAST_STEPS = 4
_SMALLEST_STORAGE = 64 * KIB


class Diagnosis:
    def __init__(self, engine: Engine, remedy: bool) -> None:
        self.rank = hosts.rank()
        self.steps = 0
        self.phase: Phase = "between steps"
        self.causes: dict[Hashable, Cause] = {}
        self.notes: dict[str, None] = {}
        self._sampler, self.batches, self._gathered = Sampler(), Batches(), Gathered(engine)
        self._growth, self._caches = Growth(self._sampler, self.batches), CacheGrowth()
        self._timeline, self._peaks = Timeline(), Peaks(engine, self.rank, self._sampler)
        self._remedies = Remedies(self.rank, self._sampler, self._gathered) if remedy else None
        self._device = self._sampler.device()
        self._activations = 0
        self._last_steps = _LastSteps(self._sampler.gpu is not None)
        self._rooms: dict[bool, int] | None = None  # Fixed when the watch ends.

    def enter(self, phase: Phase) -> None:
        if phase == self.phase:
            return
        change, self.phase = PhaseChange(self.phase, phase), phase
        before, self._device = self._device, self._sampler.device()
        self._peaks.enter(phase, self._device)
        if change.ended == "forward":
            self._activations = max(self._activations, self._device.allocated - before.allocated)
        if self.steps >= _WARM_UP:
            self._caches.see(self._device, change.ended, self.steps + 1)
        self._accept(self._growth.see_change(change))

    def before_forward(self, engine: Engine, inputs: object) -> None:
        self.enter("forward")
        self.batches.see_inputs(inputs)
        self._gathered.see_forward()
        if self._remedies is not None:
            self._remedies.before_forward(engine)
            if self.batches.is_record:
                self._prepare_for_largest_batch(self._remedies)

    def end_step(self, engine: Engine) -> None:
        self.steps += 1
        self.batches.end_step()
        self._peaks.end_step(engine)
        device = self._device
        sample = self._sampler.sample(device, self.batches.graphs)
        self._timeline.add((self.steps, *device, sample.heap, self._sampler.rss))
        self._last_steps.see(sample)
        if self._remedies is not None:
            self._remedies.step = self.steps
            self._remedies.after_step(device, sample)
        self._accept(self._gathered.see_step())
        if self.steps > _WARM_UP:
            self._accept(self._caches.causes(device, self.steps) + self._growth.see_step(self.steps, sample))
        if methods.has_monitor(engine.raw):
            scalars = {**device._asdict(), "heap": sample.heap, "rss": self._sampler.rss}
            methods.write_scalars(engine.raw, {f"Memory/{name}_MiB": n / MIB for name, n in scalars.items() if n})

    def end(self, *, conclude: bool) -> None:
        try:
            self._accept(self._growth.conclude() if conclude else [], treat=False)
            self._rooms = self._rooms_now()
        finally:
            self._peaks.close()
            self._growth.abandon()
            if self._remedies is not None:
                self._remedies.undo()

    def explain_oom(self) -> str:
        self._accept(self._growth.conclude(), treat=False)
        if not self.findings():
            self._accept(self._last_steps.causes(), treat=False)
        where = "between steps" if self.phase == "between steps" else f"in {self.phase}"
        title = f"Memory ran out {where}, on rank {self.rank}, after {self.steps} steps."
        lines = self._last_steps.explain(self.findings(), self._sampler.device())
        return "\n".join([title, *lines, str(self._peaks.now())])

    def findings(self) -> list[Finding]:
        current = [cause for cause in self.causes.values() if self._is_cured(cause) or not self._has_stopped(cause)]
        rooms = (self._rooms or self._rooms_now()) if current else {}
        return sorted((self._finding(cause, rooms[cause.on_gpu]) for cause in current), key=lambda each: -each.nbytes)

    def report(self) -> WatchReport:
        findings = self.findings()
        stopped = [
            f"Growth ({cause.verdict}{f', held by {cause.holder}' if cause.holder else ''}) was found at step "
            f"{cause.found_at}, and has stopped."
            for cause in self.causes.values()
            if self._has_stopped(cause) and not self._is_cured(cause)
        ]
        doubts = [] if findings else filter(None, [self._growth.doubt()])
        return WatchReport(
            verdict=verdict_of(findings),
            steps=self.steps,
            ranks=(self.rank,),
            findings=tuple(findings),
            actions=tuple(self._remedies.actions() if self._remedies else ()),
            notes=(*stopped, *(self._remedies.notes if self._remedies else ()), *self.notes, *doubts),
            peaks=tuple(filter(None, [self._peaks.highest()])),
            timeline=self._timeline.points(),
        )

    def _accept(self, causes: list[Cause], *, treat: bool = True) -> None:
        for cause in sorted(causes, key=lambda each: each.per_step):
            if cause.verdict == "steady":
                self.notes[cause.advice] = None
                continue
            known = self.causes.get(cause.key)
            cause.found_at, cause.since = (known.found_at, known.since) if known else (self.steps, cause.since)
            if known is None or (not self._is_cured(known) and (cause.nbytes is not None or known.nbytes is None)):
                self.causes[cause.key] = cause
            if treat and self._remedies is not None:
                self._remedies.treat(cause)

    def _prepare_for_largest_batch(self, remedies: Remedies) -> None:
        """Start the cure for fragmentation. It cannot wait for the growth to show: by then the peak has been set."""
        device = self._device
        if remedies.allocator is not None:
            remedies.allocator.before_largest_batch()
        elif self._activations >= max(SMALLEST, _ACTIVATION_SHARE * device.peak_allocated):
            cause = self._caches.fragmentation(device.reserved - device.allocated, self.steps)
            cause.phase = cause.phase or "forward"
            self._accept([cause])

    def _is_cured(self, cause: Cause) -> bool:
        return self._remedies is not None and self._remedies.cures(cause)

    def _has_stopped(self, cause: Cause) -> bool:
        if cause.kind is Kind.GATHERED and cause.trace is None:
            return self._gathered.has_stopped()
        return cause.trace is not None and self._growth.has_stopped(*cause.trace)

    def _rooms_now(self) -> dict[bool, int]:
        """Return what is left at the peak of a step, by whether it is the GPU's memory."""
        gpu, device = self._sampler.gpu, self._device
        on_gpu = 0 if gpu is None else available.on_device(gpu) - (device.peak_allocated - device.allocated)
        return {True: max(on_gpu, 0), False: available.for_this_rank()}

    def _finding(self, cause: Cause, room_left: int) -> Finding:
        cured = self._is_cured(cause)
        steps = (cause.found_at if cured else self.steps) - cause.since
        if cause.kind is Kind.FRAGMENTATION:
            room_left = max(room_left - (cause.nbytes or 0), 0)
        is_harmless = cured or cause.kind is Kind.PAGE_CACHE or cause.per_step < 1
        return Finding(
            verdict=cause.verdict,
            rank=self.rank,
            step=cause.found_at,
            nbytes=round(cause.per_step * steps) if cause.nbytes is None else cause.nbytes,
            bytes_per_step=round(cause.per_step),
            phase=cause.phase,
            holder=cause.holder,
            steps_left=None if is_harmless else int(room_left // cause.per_step),
            cured=cured,
            advice=cause.advice,
        )


class _LastSteps:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._used: deque[int] = deque(maxlen=_LAST_STEPS)

    def see(self, sample: Sample) -> None:
        self._used.append(sample.allocated if self._on_gpu else sample.anonymous)

    def causes(self) -> list[Cause]:
        """Return the holder of the most large tensors, if each of these steps added about as much."""
        gains = [later - earlier for earlier, later in pairwise(self._used)]
        if len(self._used) < _LAST_STEPS or min(gains) < max(MIB, max(gains) / 4):
            return []
        others = storages.without(storages.take(), storages.training_state()).items()
        large = {
            key: e for key, e in others if (e.place == "device") == self._on_gpu and e.nbytes >= _SMALLEST_STORAGE
        }
        groups = holders.for_storages(large)
        main = max(groups, key=lambda source: len(groups[source]), default=None)
        if main is None or len(groups[main]) < _LAST_STEPS or storages.size(groups[main]) < sum(gains):
            return []
        return [Cause(Kind.GARBAGE if main.is_garbage else Kind.TENSORS, min(gains), self._on_gpu, holder=main.path)]

    def explain(self, findings: list[Finding], device: Device) -> list[str]:
        lines = list(map(str, findings))
        if device.reserved:
            lines.insert(
                0, f"{format_bytes(device.allocated)} is allocated, of {format_bytes(device.reserved)} reserved."
            )
        if findings:
            return lines
        if len(self._used) < _LAST_STEPS:
            return [*lines, "That is too soon to tell whether anything grows."]
        return [*lines, "Nothing was growing, so this step needs more than there is: try a smaller batch."]
