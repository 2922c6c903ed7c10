"""`iter_weights()`."""

import atexit
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from .._compat import accelerator, blocks, methods, partitions
from ..diagnose import owners
from ..engines import registry
from ..errors import DeepSpeedCleanError, OptionError, RankError
from ..integrations import peft_merging
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, calls, collectives, hosts, seconds_in
from ..weights import extra_state, masters, readers, stream, zero3
from ..weights.buckets import Channel
from ..weights.stream import Stream, Unit
from . import subject
from .subject import Subject

_loops: weakref.WeakSet[Any] = weakref.WeakSet()


@atexit.register
def _leave_loops() -> None:
    """Python would close an iterator that is still held only after it has emptied the modules that this needs."""
    for loop in list(_loops):
        if not loop.gi_running:
            loop.close()


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None
    master: bool
    merge_adapters: bool
    timeout: float

    def __post_init__(self) -> None:
        subject.check_flags(master=self.master, merge_adapters=self.merge_adapters)
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise OptionError(
                f"dtype must be None or a floating-point type such as torch.bfloat16, not {self.dtype!r}."
            )

    def __str__(self) -> str:
        return f"dtype={self.dtype}, master={self.master}, merge_adapters={self.merge_adapters}"


class WeightStream:
    """A model's weights as pairs of a name and a whole tensor. Each iteration gives the values of that moment.

    `names`, `shapes` and `dtypes` are lists in the order of the pairs. Reading them needs no other rank.
    """

    def __init__(self, found: Subject, device: torch.device, options: Options) -> None:
        self._model, self._device, self._options = found.model, device, options
        self._engines = found.engines
        outputs = plan(found, units_of(found, options), options).outputs
        self.names = [weight.name for weight in outputs]
        self.shapes = [weight.shape for weight in outputs]
        self.dtypes = [weight.dtype for weight in outputs]

    def extra_states(self) -> dict[str, Any]:
        """Return the entries of the `state_dict` that are not tensors, and so are not among the pairs."""
        return extra_state.objects_in(self._model)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<{len(self)} weights of a {type(self._model).__name__}, to be streamed to {self._device}>"

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        _loops.add(loop := self._loop())
        return loop

    def _loop(self) -> Iterator[tuple[str, torch.Tensor]]:
        with calls.collective("iter_weights()"):
            engines = list(registry.unreleased(self._engines))
            found = Subject(self._model, engines) if engines else subject.of(self._model)
            planned = plan(found, units_of(found, self._options), self._options)
            announced = list(zip(self.names, self.shapes, self.dtypes, strict=True))
            if [(weight.name, weight.shape, weight.dtype) for weight in planned.outputs] != announced:
                raise OptionError(
                    "The model's weights are no longer those that were announced. Call iter_weights() again."
                )
            is_split = any(weight.split for weight in planned.inputs)
            ranks = range(hosts.world_size()) if is_split else _ranks_in(planned)
            agreement = RankAgreement(ranks, self._options.timeout, "iter_weights()", channel="stream/")
            started = pairs(found, planned, agreement, f"iter_weights({self._options})", self._device)
        yield from started


def iter_weights(
    thing: Any,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | None = None,
    master: bool = False,
    merge_adapters: bool = False,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> WeightStream:
    """Every rank must iterate if the weights are divided among ranks. Gives whole tensors, which are yours to keep.

    Args:
        thing: An engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or Fabric.
        device: Where the tensors go. By default it is the device that DeepSpeed trains on.
        dtype: What to cast floating-point weights to. Quantized ones are never cast.
        master: Give the optimizer's fp32 master weights in place of the 16-bit ones.
        merge_adapters: Give a PEFT model's base weights, under their own names, with the LoRA adapters merged.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    with calls.collective("iter_weights()", is_preparation=True):
        options = Options(dtype, master, merge_adapters, seconds_in(timeout))
        try:
            device = accelerator.device() if device is None else torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise OptionError(f"device={device!r} cannot be used: {error}") from error
        return WeightStream(subject.of(thing), device, options)


def units_of(found: Subject, options: Options) -> list[Unit]:
    weights = found.weights(options.timeout)
    is_merging = options.merge_adapters and peft_merging.has_adapters(found.model)
    return peft_merging.units(found.model, weights) if is_merging else stream.units_of(weights)


def plan(found: Subject, units: list[Unit], options: Options) -> Stream:
    owners.make_readable(found.model, found.engines, ["master_weights"] * options.master)
    precise = {
        param: master for engine in found.engines * options.master for param, master in masters.of(engine).items()
    }
    return Stream(units, options.dtype, precise if options.master else None)


def _ranks_in(planned: Stream) -> list[int]:
    members = list(map(collectives.members, planned.groups()))
    if None in members:
        raise RankError(
            "The weights are divided among ranks whose process group has been destroyed. Call init_process_group() "
            "again on every rank."
        )
    return [rank for ranks in members for rank in ranks or ()]


def pairs(
    found: Subject, planned: Stream, agreement: RankAgreement, call: str, device: torch.device | None
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Needs every rank of the agreement. They meet at once, and gather as the result is iterated."""

    def progress() -> list[Any]:
        return [(registry.state_of(engine), methods.updates(engine)) for engine in found.engines]

    def check() -> None:
        if progress() != at_start:
            raise DeepSpeedCleanError("The engine took a step, or ended, in the middle of a loop over its weights.")
        if reader.is_outdated:
            raise DeepSpeedCleanError("The model was loaded or restored in the middle of a loop over its weights.")

    at_start, reader = progress(), readers.Reader(weight.tensor for weight in planned.inputs)
    with agreement.attempt("start streaming the weights"):
        _ranks_in(planned)
        found.wait_for_updates(agreement.timeout)
        are_even = subject.meet(agreement, call, subject.layout_of(planned.inputs), planned.groups())
        _check_blocks(planned)
    return planned.run(Channel(agreement, not are_even), device, check)


def _check_blocks(planned: Stream) -> None:
    """Each rank sends its part of a gathered parameter, which is right only if all have the same, exact copy."""
    sharded = [w.tensor for w in planned.inputs if w.tensor is not None and partitions.is_partitioned(w.tensor)]
    for block in blocks.open_on(sharded):
        params = [param for param in blocks.parameters_of(block) if zero3.shard_of(param).ranks > 1]
        editors = blocks.modifiers(block)
        if any(editors[id(param)] is not None or not zero3.gathers_exactly(param) for param in params):
            raise OptionError(
                "Leave the GatheredParameters block first: until then the ranks may have different values."
            )
