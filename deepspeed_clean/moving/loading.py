"""`load_weights()`: read and check everything, agree, and only then write."""

import functools
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

import torch

from .._compat import HOST, anatomy, optimizer_state, partitions, quantized
from ..diagnose import owners
from ..errors import DeepSpeedCleanWarning, DoesNotFitError, OptionError, RankError
from ..integrations import peft_adapters
from ..memory import available
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, calls, hosts, seconds_in
from ..reports import ROLES, format_bytes
from ..weights import listing, progress
from ..weights.listing import Weight
from ..weights.staging import Staging
from . import sources, subject
from .matching import Matcher, Unmatched
from .subject import Subject

Source = str | os.PathLike[str] | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_ROW = 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def load_weights(
    thing: Any,
    source: Source,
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
    with calls.collective("load_weights()"):
        subject.check_flags(reset_optimizer=reset_optimizer, strict=strict)
        timeout = seconds_in(timeout)
        return _load(subject.of(thing), source, reset_optimizer, strict, timeout)


def _load(found: Subject, source: Source, reset_optimizer: bool, strict: bool, timeout: float) -> Unmatched:
    weights = found.weights(timeout)
    is_shared = found.engines or any(map(partitions.is_partitioned, found.model.parameters()))
    agreement = RankAgreement(
        range(hosts.world_size() if is_shared else 0), timeout, "load_weights()", channel="load/"
    )
    with agreement.attempt("load the weights"), torch.inference_mode(False), torch.no_grad():
        found.wait_for_updates(timeout)
        subject.meet(agreement, f"load_weights({reset_optimizer=}, {strict=})", subject.layout_of(weights), ())
        try:
            _check_engines(found, reset_optimizer)
            load = _Load(found, weights, reset_optimizer, agreement)
            unmatched = load.read(source, strict)
        except (OptionError, DoesNotFitError) as error:
            raise type(error)(f"{error} Nothing was changed.") from error.__cause__
        advice = "The weights are partly loaded; call load_weights again."
        is_alike = agreement.agree(
            "compare", load.checksum_of_shards(), lambda each: len(set(each.values()) - {None}) < 2
        )
        if not (is_alike and agreement.commit("write the weights", load.checksum_of_replicas(), load.write, advice)):
            raise RankError("The ranks were given different weights. Nothing was changed.")
        agreement.agree("finish loading")
    return unmatched


def _check_engines(found: Subject, reset_optimizer: bool) -> None:
    owners.make_readable(found.model, found.engines, ROLES if reset_optimizer else ["master_weights", "gradients"])
    if any(peft_adapters.merged(found.model)):
        raise OptionError(
            "An adapter is merged into the weights, and would be unmerged from others. Unmerge it first."
        )
    for engine in found.engines:
        if anatomy.wrapper_of(engine).get("zenflow"):
            raise OptionError("ZenFlow keeps updates under way that would overwrite the loaded weights.")
        if reset_optimizer and (obstacle := optimizer_state.obstacle_to_reset(engine)):
            raise OptionError(f"The optimizer cannot be reset: {obstacle}.")
        for kind in optimizer_state.unknown_kinds(engine) if reset_optimizer else ():
            message = f"Only the `state` of {kind} is reset. Whatever else it has learnt stays."
            warnings.warn(message, DeepSpeedCleanWarning, stacklevel=4)


class _Load:
    def __init__(
        self, found: Subject, weights: Sequence[Weight], reset_optimizer: bool, agreement: RankAgreement
    ) -> None:
        self._found, self._weights, self._reset_optimizer = found, weights, reset_optimizer
        # Another engine that trains a shared layer would put the old values back from its master weights.
        engines = list(dict.fromkeys([*found.engines, *subject.engines_on(found.model)]))
        owners.make_readable(found.model, engines, ["master_weights"])
        self._staging = Staging(found.model, engines, agreement.timeout, rounds_masters=reset_optimizer)
        self._is_compared = not agreement.is_alone
        self._of_replicas: dict[str, int] = {}
        self._of_shards: dict[str, int] | None = {}
        self._loaders: list[Callable[[], object]] = []
        plain = listing.namer(found.model)
        layers = ((path, module) for path, module in found.model.named_modules() if quantized.is_bitsandbytes(module))
        self._layers = {plain(path): module for path, module in layers if quantized.layers_among([module])}
        self._by_layer: dict[str, dict[str, torch.Tensor]] = {}

    def read(self, source: Source, strict: bool) -> Unmatched:
        model, room = self._found.model, available.for_this_rank()
        matcher, first_names = Matcher(model, self._weights), dict[Weight, str]()
        with progress.bar("Loading weights", sum(weight.nbytes for weight in self._weights), hosts.rank()) as bar:
            parts = sources.parts_of(source, model)
            if any(part.is_checkpoint for part in parts):  # Of a file, a rank reads only its own shards.
                self._of_shards = None
            for name, weight, tensor in chain.from_iterable(map(matcher.match, parts)):
                first = first_names.setdefault(weight, name)
                if not self._take(weight, tensor.detach()):
                    raise OptionError(f"{first!r} and {name!r} are one tied weight, and differ in the source.")
                if self._staging.nbytes > room:
                    raise DoesNotFitError(f"This rank's part of the weights needs over the {format_bytes(room)} free.")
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
        return subject.checksum(sorted(self._of_replicas.items()))

    def checksum_of_shards(self) -> int | None:
        return None if self._of_shards is None else subject.checksum(sorted(self._of_shards.items()))

    def write(self) -> None:
        """It can be repeated."""
        for loader in self._loaders:
            loader()
        self._staging.write()
        for engine in self._found.engines:
            optimizer_state.drop_gradients(engine)
            if self._reset_optimizer:
                optimizer_state.reset(engine)


def _checksum(tensor: torch.Tensor) -> int:
    """Return a number that depends on every bit. Sums of rows and columns take far less time than a CRC of all."""
    bits = tensor.contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    rows, rest = bits[: len(bits) // _ROW * _ROW].view(-1, _ROW), bits[len(bits) // _ROW * _ROW :]
    sums = torch.cat([rows.sum(0, dtype=bits.dtype), rows.sum(1, dtype=bits.dtype), rest])
    return zlib.crc32(sums.cpu().numpy().tobytes())
