"""The peak inside a step: its phase, and the roles that make it up.

In one step, memory is read at many points. In the next, the engine's storages are listed at the highest point of each
phase. After that nothing is added to a step.
"""

import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch

from ..._compat import features, pytorch
from ...engine.events import wrap
from ...engine.inventory import Inventory
from ...engine.view import Engine
from ...memory import readings
from ...reports import Peak, Phase, Role
from .sampling import Device, Sampler

_FIRST_STEP = 2  # Before it there is no optimizer state, and ZeRO-3 does not prefetch.
# A fragmented heap takes tens of milliseconds to count. Readings that slow get only this share of the time.
_SLOW = 0.005
_SHARE_FOR_READING = 0.2


class Peaks:
    def __init__(self, engine: Engine, rank: int, sampler: Sampler) -> None:
        self._engine, self._rank, self._sampler = weakref.ref(engine.raw), rank, sampler
        self._allowed = features.allowed_gathered_bytes(engine.raw)
        self._hooks = ExitStack()
        self._failure: Exception | None = None
        self._phase: Phase = "between steps"
        self._step, self._points, self._next_reading = 1, Counter[Phase](), 0.0
        self._highest: dict[Phase, tuple[int, int]] = {}  # The level, and the number of the point.
        self._listed: dict[Phase, tuple[int, Counter[Role]]] = {}
        self._outside = 0  # On a CPU: what the heap holds besides the engine.
        self._allocators_peak = sampler.device().peak_allocated
        self._record: tuple[Phase, int] | None = None  # The phase and step in which that last rose.

    def enter(self, phase: Phase, device: Device) -> None:
        if self._failure is not None:
            raise self._failure
        self._probe()
        if device.peak_allocated > self._allocators_peak:
            self._record = self._phase, self._step
        self._allocators_peak, self._phase = device.peak_allocated, phase

    def end_step(self, engine: Engine) -> None:
        self._step += 1
        if self._step == _FIRST_STEP:
            self._place_probes(engine)
        elif self._step == _FIRST_STEP + 1:
            self._points.clear()
            self._outside = 0 if self._sampler.gpu else self._level() - self._roles().total()
        elif self._step == _FIRST_STEP + 2:
            self.close()

    def close(self) -> None:
        self._hooks.close()

    def _place_probes(self, engine: Engine) -> None:
        def after(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            result = original(*args, **kwargs)
            self._hook()
            return result

        for owner, name in features.FETCHES if engine.stage == 3 else ():
            wrap(self._hooks, owner, name, after)
        for param in engine.stepped_params:
            if param.requires_grad and param.is_leaf:
                self._hooks.enter_context(param.register_post_accumulate_grad_hook(self._hook))
        if pytorch.takes_step_hooks(optimizer := vars(engine.raw).get("basic_optimizer")):
            self._hooks.enter_context(optimizer.register_step_post_hook(self._hook))

    def _hook(self, *_: object) -> None:
        """Take a reading in the middle of the training's own calls, which no fault of the watch may end."""
        try:
            self._probe()
        except Exception as error:  # noqa: BLE001 - raised at the next change of phase, where it stops only the watch
            self._failure = error.with_traceback(None)

    def _probe(self) -> None:
        if not _FIRST_STEP <= self._step <= _FIRST_STEP + 1 or torch.compiler.is_compiling():
            return
        phase = self._phase
        self._points[phase] += 1
        if self._step > _FIRST_STEP:
            if phase in self._highest and self._highest[phase][1] == self._points[phase]:
                self._listed[phase] = self._level() - self._outside, self._roles()
        elif (started := time.perf_counter()) >= self._next_reading or phase not in self._highest:
            self._highest[phase] = max(self._highest.get(phase, (0, 0)), (self._level(), self._points[phase]))
            cost = time.perf_counter() - started
            self._next_reading = started + (cost / _SHARE_FOR_READING if cost > _SLOW else 0)

    def _level(self) -> int:
        return self._sampler.device().allocated if self._sampler.gpu else readings.malloc_bytes() or 0

    def _roles(self) -> Counter[Role]:
        raw, found = self._engine(), Counter[Role]()
        if raw is not None and Engine(raw).record is None:
            for entry in Inventory(engines=[Engine(raw)]).entries.values():
                if (entry.place == "device") == bool(self._sampler.gpu):
                    found[entry.role] += entry.nbytes
        return found

    def _peak(self, phase: Phase, step: int, level: int, roles: Counter[Role]) -> Peak:
        total = max(level, roles.total())
        return Peak(rank=self._rank, phase=phase, step=step, nbytes=total, roles=roles, allowed=self._allowed)

    def highest(self) -> Peak | None:
        """Return the highest peak. The GPU's allocator also knows of those between two points, and in later steps."""
        if self._step <= _FIRST_STEP + 1 or not self._listed:
            return None
        if self._record is not None and (phase := self._record[0]) in self._listed:
            return self._peak(*self._record, self._allocators_peak, self._listed[phase][1])
        phase = max(self._listed, key=lambda each: max(self._listed[each][0], self._listed[each][1].total()))
        return self._peak(phase, _FIRST_STEP + 1, *self._listed[phase])

    def now(self) -> Peak:
        """Return the memory in use at this moment, when it has run out."""
        return self._peak(self._phase, self._step, self._level() if self._sampler.gpu else 0, self._roles())
