"""`iter_weights()`."""

import atexit
import functools
import weakref
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from types import GeneratorType
from typing import NamedTuple, cast

import torch

from .._compat import accelerator
from ..distributed import DEFAULT_TIMEOUT, collectives, hosts
from ..engine import extra_state, inventory, listing, support
from ..engine.listing import Unit
from ..engine.model import Model
from ..engine.operation import Operation, check_flags, operation
from ..engine.view import State, unreleased
from ..errors import DeepSpeedCleanError, OptionError
from ..integrations import peft_merging, pretrained
from ..resolve import resolve_one
from ..shards import masters
from . import selection, splits, stream
from .stream import Channel, Stream

_loops: "weakref.WeakSet[GeneratorType[tuple[str, torch.Tensor], None, None]]" = weakref.WeakSet()


@atexit.register
def _leave_loops() -> None:
    """Close the open loops at exit.

    Python would close an iterator that is still held only after it has emptied the modules that this needs.
    """
    for loop in list(_loops):
        if not loop.gi_running:
            loop.close()


@dataclass(frozen=True)
class StreamOptions:
    dtype: torch.dtype | None
    master: bool
    merge_adapters: bool
    timeout: float
    checkpoint_names: bool = False
    only: selection.Only = None

    def __post_init__(self) -> None:
        check_flags(master=self.master, merge_adapters=self.merge_adapters, checkpoint_names=self.checkpoint_names)
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise OptionError(
                f"dtype must be None or a floating-point type such as torch.bfloat16, not {self.dtype!r}."
            )

    def __str__(self) -> str:
        return f"dtype={self.dtype}, master={self.master}, merge_adapters={self.merge_adapters}"


class ParamMeta(NamedTuple):
    """What vLLM's senders want to know of a weight before it comes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class WeightStream:
    """A model's weights as pairs of a name and a whole tensor. Each iteration gives the values of that moment.

    `names`, `shapes` and `dtypes` are lists in the order of the pairs. Reading them needs no other rank.
    """

    def __init__(self, model: Model, device: torch.device, options: StreamOptions) -> None:
        self._model, self._engines, self._device, self._options = model.module, model.running, device, options
        outputs = plan(model, units_of(model, options), options).outputs
        self.names = [weight.name for weight in outputs]
        self.shapes = [weight.shape for weight in outputs]
        self.dtypes = [weight.dtype for weight in outputs]

    def metadata(self) -> list[ParamMeta]:
        """Return the three lists as one. With this, the stream is a weight source for vLLM's senders."""
        return list(map(ParamMeta, self.names, self.dtypes, map(tuple, self.shapes)))

    def extra_states(self) -> dict[str, object]:
        """Return the entries of the `state_dict` that are not tensors, and so are not among the pairs."""
        return extra_state.objects_in(self._model)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<{len(self)} weights of a {type(self._model).__name__}, to be streamed to {self._device}>"

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        _loops.add(loop := cast("GeneratorType[tuple[str, torch.Tensor], None, None]", self._loop()))
        return loop

    def _loop(self) -> Iterator[tuple[str, torch.Tensor]]:
        with operation("iter_weights()", self._options.timeout) as call:
            model = Model(self._model, unreleased(self._engines) or None)
            support.check("iter_weights()", model)
            planned = plan(model, units_of(model, self._options), self._options)
            announced = list(zip(self.names, self.shapes, self.dtypes, strict=True))
            if [(weight.name, weight.shape, weight.dtype) for weight in planned.outputs] != announced:
                raise OptionError(
                    "The model's weights are no longer those that were announced. Call iter_weights() again."
                )
            ranks = collectives.ranks_in(planned.groups())
            if any(weight.split for weight in planned.inputs):
                ranks = list(hosts.all_ranks())
            channel = open_stream(call, "iter_weights()", model, ranks, planned, self._options)
            if accelerator.is_cuda() and not channel.is_private:  # Pinning would wait for a stuck collective.
                channel.allocate_on_host = stream.PinnedWhileDropped()
            call.needs_last_round = False  # The stream outlasts this block, and holds its own.
            started = pairs(model, planned, channel, self._device)
        del model, call  # They know every engine in the process, which the loop must not keep alive.
        yield from started


def iter_weights(
    thing: object,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | None = None,
    master: bool = False,
    merge_adapters: bool = False,
    *,
    only: str | Iterable[str] | None = None,
    checkpoint_names: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> WeightStream:
    """Every rank must iterate if the weights are divided among ranks. Gives whole tensors, which are yours to keep.

    Args:
        thing: An engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or Fabric.
        device: Where the tensors go. By default it is the device that DeepSpeed trains on.
        dtype: What to cast floating-point weights to. Quantized ones are never cast.
        master: Give the optimizer's fp32 master weights in place of the 16-bit ones.
        merge_adapters: Give a PEFT model's base weights, under their own names, with the LoRA adapters merged.
        only: "trainable", or names or glob patterns. Nothing else is gathered.
        checkpoint_names: Give the names and the layout that `save_pretrained` writes, which vLLM expects.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    with operation("iter_weights()", timeout, is_preparation=True) as call:
        options = StreamOptions(dtype, master, merge_adapters, call.timeout, checkpoint_names, selection.parse(only))
        try:
            device = accelerator.device() if device is None else torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise OptionError(f"device={device!r} cannot be used: {error}") from error
        support.check("iter_weights()", model := resolve_one(thing))
        return WeightStream(model, device, options)


def units_of(model: Model, options: StreamOptions) -> list[Unit]:
    weights = splits.whole_model(model, options.timeout)
    is_merging = options.merge_adapters and peft_merging.has_adapters(model.module)
    units = peft_merging.units(model.module, weights) if is_merging else stream.units_of(weights)
    if options.checkpoint_names:
        if not is_merging and peft_merging.has_adapters(model.module):
            raise OptionError("A checkpoint has no names for PEFT's layers. Pass merge_adapters=True too.")
        units = as_in_checkpoint(peft_merging.base_model_of(model.module), units)
    return selection.select(units, options.only)


def as_in_checkpoint(model: torch.nn.Module, units: list[Unit]) -> list[Unit]:
    """Return units that give what `save_pretrained` would write."""
    untied = pretrained.is_untied(model, [weight for unit in units for weight in unit.outputs])
    return pretrained.as_saved(model, [each for unit in units for each in _under_each_name(model, unit, untied)])


def _under_each_name(model: torch.nn.Module, unit: Unit, untied: bool) -> list[Unit]:
    if unit.compute:
        return [unit]
    names = pretrained.names_to_save(model, unit.outputs[0], untied)
    return [Unit(unit.inputs, [replace(unit.outputs[0], names=(name,))]) for name in names]


def plan(model: Model, units: list[Unit], options: StreamOptions) -> Stream:
    if not options.master:
        return Stream(units, options.dtype, None)
    engines = [*model.neighbours, *model.current]  # Of a shared layer, the model's own engine has the last word.
    inventory.make_readable(model.module, engines, ["master_weights"])
    precise = {param: master for engine in engines for param, master in masters.of(engine.raw).items()}
    return Stream(units, options.dtype, precise)


def open_stream(
    call: Operation, verb: support.Verb, model: Model, ranks: Iterable[int], planned: Stream, options: StreamOptions
) -> Channel:
    """Needs these ranks. Holds the opening round, and returns the way by which the buckets will travel."""
    layout = functools.partial(splits.layout_of, planned.inputs)
    are_even = call.open(verb, model, ranks, options=str(options), layout=layout, groups=planned.groups())
    return Channel(call.agreement, is_private=not are_even)


def pairs(
    model: Model, planned: Stream, channel: Channel, device: torch.device | None
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Needs the ranks of the channel, which gather as the result is iterated."""

    def progress() -> list[tuple[State, int]]:
        return [(engine.state, engine.updates) for engine in engines]

    def check() -> None:
        if progress() != at_start:
            raise DeepSpeedCleanError("The engine took a step, or ended, in the middle of a loop over its weights.")
        if reader.is_outdated:
            raise DeepSpeedCleanError("The model was loaded or restored in the middle of a loop over its weights.")

    engines = model.current
    at_start, reader = progress(), listing.Reader(weight.tensor for weight in planned.inputs)
    return planned.run(channel, device, check)
