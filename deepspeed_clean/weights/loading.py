"""`load_weights()`: read and check everything, agree, and only then write."""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import chain

import torch

from .._compat import HOST, optimizers, partitions, quantized
from ..distributed import DEFAULT_TIMEOUT, RankAgreement, hosts, opening
from ..engine import inventory, listing
from ..engine.listing import Weight
from ..engine.model import Model
from ..engine.operation import check_flags, operation
from ..errors import OptionError, RankError, warn
from ..integrations import peft_adapters
from ..memory import capacity
from ..reports import ROLES
from ..resolve import resolve_one
from ..shards import gather
from . import sources, splits
from .matching import Matcher, Unmatched
from .staging import Staging

WeightSource = str | os.PathLike[str] | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_ROW = 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def load_weights(
    thing: object,
    source: WeightSource,
    reset_optimizer: bool = False,
    strict: bool = True,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> Unmatched:
    """Needs every rank, each with the same source. Replaces the weights, their shards and their master copies.

    Args:
        thing: An engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or Fabric.
        source: A mapping or pairs of names and whole tensors, a safetensors or PyTorch file, or a folder of them.
        reset_optimizer: Make the optimizer and the loss scale as new. The learning rate and its scheduler stay.
        strict: Refuse a source that lacks some of the model's names, or has others.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    with operation("load_weights()", timeout) as call:
        check_flags(reset_optimizer=reset_optimizer, strict=strict)
        model = resolve_one(thing)
        weights = functools.cache(lambda: splits.whole_model(model, call.timeout))
        call.open(
            "load_weights(reset_optimizer=True)" if reset_optimizer else "load_weights()",
            model,
            hosts.all_ranks() if model.needs_other_ranks else (),
            options=f"{strict=}",
            layout=lambda: splits.layout_of(weights()),
        )
        for engine in model.running:
            call.check_groups(engine)
        for engine in model.running if reset_optimizer else ():
            for kind in optimizers.unknown_kinds(engine.raw):
                message = f"Only the `state` of {kind} is reset. Whatever else it has learnt stays."
                warn(message)
        with contextlib.closing(_Load(model, weights(), reset_optimizer, call.agreement)) as load:
            unmatched = load.read(source, strict)
            advice = "The weights are partly loaded; call load_weights again."
            is_alike = call.agreement.agree("compare", load.checksum_of_shards(), _are_alike)
            if not (is_alike and call.commit(load.checksum_of_replicas(), load.write, advice)):
                raise RankError("The ranks were given different weights. Nothing was changed.")
    return unmatched


def _are_alike(checksums: dict[int, int | None]) -> bool:
    return len(set(checksums.values()) - {None}) < 2


class _Load:
    def __init__(
        self, model: Model, weights: Sequence[Weight], reset_optimizer: bool, agreement: RankAgreement
    ) -> None:
        self._model, self._weights = model.module, weights
        self._to_reset = model.running if reset_optimizer else []
        # Another engine that trains a shared layer would put the old values back from its master weights.
        self._engines = list(dict.fromkeys([*model.current, *model.neighbours]))
        inventory.make_readable(model.module, self._engines, ["master_weights", "gradients"])
        inventory.make_readable(model.module, self._to_reset, ROLES)
        self._staging = Staging(model.module, self._engines, agreement.timeout, rounds_masters=reset_optimizer)
        self._is_compared = not agreement.is_alone
        self._of_replicas: dict[str, int] = {}
        self._of_shards: dict[str, int] | None = {}
        self._loaders: list[Callable[[], object]] = []
        plain = listing.namer(model.module)
        layers = ((path, module) for path, module in model.module.named_modules() if quantized.is_bitsandbytes(module))
        self._layers = {plain(path): module for path, module in layers if quantized.layers_among([module])}
        self._by_layer: dict[str, dict[str, torch.Tensor]] = {}

    def close(self) -> None:
        self._staging.close()
        self._by_layer.clear()
        self._loaders.clear()

    def read(self, source: WeightSource, strict: bool) -> Unmatched:
        model, total = self._model, sum(weight.nbytes for weight in self._weights)
        # The source may have only some of the weights. With a master copy, one takes three times its size.
        at_most = capacity.demand({HOST: 3 * total})
        matcher, first_names = Matcher(model, self._weights), dict[Weight, str]()
        with gather.progress_bar("Loading weights", total, hosts.rank()) as bar, self._staging.copier:
            parts = sources.parts_of(source, model)
            if any(part.is_checkpoint for part in parts):  # Of a file, a rank reads only its own shards.
                self._of_shards = None
            for name, weight, tensor in chain.from_iterable(map(matcher.match, parts)):
                first = first_names.setdefault(weight, name)
                if not self._take(weight, tensor.detach()):
                    raise OptionError(f"{first!r} and {name!r} are one tied weight, and differ in the source.")
                capacity.require(
                    "This rank's part of the source", capacity.with_host_need(at_most, self._staging.nbytes)
                )
                bar.update(weight.nbytes)
        unmatched = matcher.unmatched(strict)
        self._loaders += matcher.extra_states.values()
        self._loaders.append(functools.partial(peft_adapters.note_loaded_beside, model, matcher.beside_adapters()))
        self._staging.finish_prefetches()
        lacking = {self._layer_of(name): name for name in unmatched.missing_keys if not name.endswith("bias")}
        for path, saved in self._by_layer.items():
            try:
                if path in lacking:
                    raise ValueError(f"the source lacks {lacking[path]!r}")
                self._loaders.append(quantized.loader(self._layers[path], saved))
            except (KeyError, ValueError) as error:
                raise OptionError(f"The quantized layer {path!r} cannot be loaded: {error}.") from error
        return unmatched

    def _layer_of(self, name: str) -> str | None:
        while name and name not in self._layers:
            name = name.rpartition(".")[0]
        return name if name in self._layers else None

    def _take(self, weight: Weight, tensor: torch.Tensor) -> bool:
        if self._is_compared:
            self._note(weight, tensor)
        path = self._layer_of(weight.name) if weight.is_packed and weight.tensor is not None else None
        if path is not None:
            name = weight.name.removeprefix(path).removeprefix(".")
            is_needed = weight.kind == "derived" or quantized.has_whole_copy(self._layers[path])
            self._by_layer.setdefault(path, {}).update({name: tensor.to(HOST, copy=True)} if is_needed else {})
        if weight.kind != "derived":
            return self._staging.add(weight, tensor)
        if path is None and weight.tensor is not None and not tensor.to(weight.tensor).equal(weight.tensor):
            raise OptionError(f"{weight.name!r} is no parameter or buffer, so it cannot take a new value.")
        return True

    def _note(self, weight: Weight, tensor: torch.Tensor) -> None:
        if weight.kind != "parameter" and not weight.is_packed:  # Each rank has running statistics of its own.
            self._of_replicas[weight.name] = 0
        elif weight.tensor is None or weight.split or not partitions.has_no_replicas(weight.tensor):
            self._of_replicas[weight.name] = _checksum(tensor)
        else:
            flat = tensor.reshape(-1)
            self._of_replicas[weight.name] = _checksum(torch.cat([flat[:_ROW], flat[-_ROW:]]))
            if self._of_shards is not None:
                self._of_shards[weight.name] = _checksum(tensor)

    def checksum_of_replicas(self) -> int:
        """Return a number for all values that several ranks keep, and for both ends of each sharded weight."""
        return opening.checksum(sorted(self._of_replicas.items()))

    def checksum_of_shards(self) -> int | None:
        return None if self._of_shards is None else opening.checksum(sorted(self._of_shards.items()))

    def write(self) -> None:
        """Write what has been read. It can be repeated."""
        for loader in self._loaders:
            loader()
        with self._staging.copier:
            self._staging.write()
        for engine in self._engines:
            optimizers.drop_gradients(engine.raw)
        for engine in self._to_reset:
            optimizers.reset_state(engine.raw)


def _checksum(tensor: torch.Tensor) -> int:
    """Return a number that depends on every bit. Sums of rows and columns take far less time than a CRC of all."""
    bits = tensor.contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    rows, rest = bits[: len(bits) // _ROW * _ROW].view(-1, _ROW), bits[len(bits) // _ROW * _ROW :]
    sums = torch.cat([rows.sum(0, dtype=bits.dtype), rows.sum(1, dtype=bits.dtype), rest])
    return zlib.crc32(sums.cpu().numpy().tobytes())
