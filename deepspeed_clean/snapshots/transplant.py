"""Putting a portable snapshot's state into an engine, which may divide it among the ranks in another way."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._compat import fp8, optimizers, partitions, passes, training_state
from .._compat.engine import progress
from ..distributed import RankAgreement, hosts
from ..engine import extra_state, listing
from ..engine.events import TRAINING, Guard, MethodCall
from ..engine.listing import Weight
from ..engine.model import Model
from ..engine.view import Engine, modules_in
from ..errors import DeepSpeedCleanError, OptionError
from ..memory.copying import Copier, Pair
from ..shards import masters, optimizer_state, zero3
from ..shards.optimizer_state import SteppedTensor
from ..shards.resharding import Move, reshard
from ..shards.sharded import ShardedTensor
from . import portable, storages
from .portable import PortableState, SavedWeight

PARTLY_RESTORED = "The engine is partly restored. Call restore(into=engine) again, on every rank."


class Transplant:
    """One restore. Making it checks and allocates, and changes nothing."""

    def __init__(self, state: PortableState, engine: Engine, timeout: float) -> None:
        self._state, self._engine, self._weights = state, engine, portable.weights_of(engine)
        self._stepped = list(optimizer_state.stepped_in(engine.raw))
        self._saved = {weight.tensor: state.weights.get(name) for name, weight in self._weights.items()}
        self._check()
        self._schedulers = state.schedule.matching(engine) if state.optimizer else []
        holders = extra_state.holders(listing.unwrapped(engine.model))
        if differing := holders.keys() ^ state.extra_states.keys():
            raise OptionError(f"Only one of the snapshot and the model has {min(differing)!r}.")
        self._setters = [
            extra_state.checked_setter(name, holders[name], each) for name, each in state.extra_states.items()
        ]
        zero3.finish_prefetches(engine.params, modules_in(engine.model), timeout)

        self._moves, self._compared, self._strided = list[Move](), list[Move](), list[Pair]()
        self._moments: list[torch.Tensor] = []
        self._plan_weights()
        lacking = [each for each in self._stepped if not each.state]
        storages.check_room(
            (each.tensor.device, each.tensor.nbytes * len(self._model_for(each).moments)) for each in lacking
        )
        self._states = [self._plan_state(each) for each in self._stepped]
        trained = {param for each in self._stepped for param in each.part.params}
        now = (
            name for name, weight in self._weights.items() if weight.tensor in trained and weight.tensor.requires_grad
        )
        self.fresh = [name for name in now if not state.weights[name].has_been_trained]

    def _check(self) -> None:
        state, stepped = self._state, set(self._engine.stepped_params)
        if state.place != (hosts.rank(), hosts.world_size()):
            raise OptionError(
                "The snapshot was taken on rank {} of {}, and needs the same ranks.".format(*state.place)
            )
        if differing := state.weights.keys() ^ self._weights.keys():
            lacking = "model" if min(differing) in state.weights else "snapshot"
            raise OptionError(f"The {lacking} lacks {min(differing)!r}. They differ in {len(differing)} name(s).")
        for name, weight in self._weights.items():
            saved = state.weights[name]
            if (old := _kind_of(saved.description)) != (new := _kind_of(weight)):
                raise OptionError(f"{name!r} is {old} in the snapshot, and {new} in the model.")
            if saved.is_trained and not saved.is_frozen and weight.tensor not in stepped:
                raise OptionError(
                    f"This engine does not train {name!r}, whose optimizer state would be lost. To drop that, freeze "
                    "it before you take the snapshot."
                )
        if state.optimizer not in (None, kind := portable.optimizer_kind(self._engine)):
            raise OptionError(
                f"The snapshot has the state of {state.optimizer}, and this engine's optimizer is {kind}."
            )

    def _plan_weights(self) -> None:
        # Another engine that trains a shared layer would put the old values back from its master weights.
        precise = [masters.copies_in(each.raw) for each in (self._engine, *Model.of(self._engine.raw).neighbours)]
        for name, weight in self._weights.items():
            if (share := self._state.weights[name].values) is None:
                continue
            param, target = weight.tensor, portable.stored(weight)
            assert param is not None
            if weight.is_packed or weight.kind == "derived":  # Such values have a meaning only together.
                self._compared.append(Move(share.sharded(), [portable.check_division(target)]))
                continue
            targets = [target if partitions.is_partitioned(param) else self._in_place(param.data)]
            if partitions.stays_whole(param):
                targets.append(self._in_place(param.data))
            targets += [found[param] for found in precise if isinstance(param, nn.Parameter) and param in found]
            self._moves.append(Move(share.sharded(), list(map(portable.check_division, targets))))
        for name, buffer in portable.unlisted_buffers(self._engine, self._weights).items():
            saved = self._state.buffers.get(name)  # Where it differs in kind, it is a cache.
            if saved is not None and (saved.layout.shape, saved.layout.dtype) == (buffer.shape, buffer.dtype):
                self._moves.append(Move(saved.sharded(), [self._in_place(buffer.data)]))

    def _in_place(self, tensor: torch.Tensor) -> ShardedTensor:
        """Return a whole tensor as a target. One that has gaps or another order is filled through a copy."""
        if not (values := fp8.values_of(tensor)).is_contiguous():
            self._strided.append((values, values := values.contiguous()))
        return portable.whole(values)

    def _model_for(self, stepped: SteppedTensor) -> SavedWeight:
        """Return a saved weight whose kinds of state the tensor is to have. Raise if its parameters disagree."""
        saved = [found for found in map(self._saved.get, stepped.part.params) if found is not None]
        started = [each for each in saved if each.moments or each.counts] or saved
        for each in started:
            if _counts_of(each) != _counts_of(started[0]) or each.moments.keys() != started[0].moments.keys():
                raise OptionError(
                    f"{each.description.name!r} and {started[0].description.name!r} have had different numbers of "
                    "steps, and this engine counts them together. Put them in different groups."
                )
        return started[0]

    def _plan_state(self, stepped: SteppedTensor) -> dict[str, object]:
        """Return the state that the tensor is to have, in the memory of its present one where that is possible."""
        model = self._model_for(stepped)
        if not (model.moments or model.counts):
            return {}
        state = dict(stepped.state or passes.first_state(stepped.optimizer, stepped.group, stepped.tensor))
        if not state:
            state = {key: torch.empty_like(stepped.tensor.data) for key in model.moments} | copy.deepcopy(model.counts)
        if differing := state.keys() ^ {*model.moments, *model.counts}:
            raise OptionError(f"Only one of the snapshot's optimizer and this engine's keeps {min(differing)!r}.")
        for key, count in model.counts.items():
            state[key] = _like(state[key], count)
        for key in model.moments:
            values = state[key]
            assert isinstance(values, torch.Tensor)
            self._moments.append(flat := self._in_place(values).read().view(values.shape))
            for param, target in stepped.divide(flat).items():
                if (saved := self._saved[param]) is not None and key in saved.moments:
                    self._moves.append(Move(saved.moments[key].sharded(), [portable.check_division(target)]))
        return state

    def compare_quantized(self, agreement: RankAgreement) -> None:
        """Needs every rank. Raises unless the engine has the snapshot's quantized weights already."""
        are_equal: list[bool] = []

        def compare(pairs: Iterator[Pair]) -> None:
            are_equal.extend(torch.equal(_bytes_of(own), _bytes_of(saved).to(own.device)) for own, saved in pairs)

        reshard(self._compared, agreement, compare)
        if not agreement.agree("compare", all(are_equal), lambda messages: all(messages.values())):
            raise OptionError("The model's quantized weights are not those of the snapshot. Load those first.")

    def block_training(self) -> None:
        """Make the engine raise until `write` has finished."""
        TRAINING.observe((guard := Guard()).undo, _refuse, self._engine)
        self._engine.bookkeeping.restore_guard = guard

    def write(self, agreement: RankAgreement) -> None:
        """Needs every rank."""
        engine, params = self._engine, self._engine.params
        for param in filter(partitions.is_partitioned, params):
            if not partitions.stays_whole(param):
                zero3.repartition(param, write=False)
            partitions.drop_secondary_shard(param)
        for stepped, state in zip(self._stepped, self._states, strict=True):
            stepped.optimizer.state.pop(stepped.tensor, None)
            stepped.optimizer.state.update({stepped.tensor: state} if state else {})
        for values in self._moments:  # For the padding, and the parameters that start afresh.
            values.zero_()
        with Copier() as copier:
            reshard(self._moves, agreement, lambda pairs: list(copier.copy(pairs)))
        for target, values in self._strided:
            target.copy_(values)
        for set_extra_state in self._setters:
            set_extra_state()
        optimizers.drop_gradients(engine.raw)
        if engine.trains:
            progress.link_state(engine.raw)
            training_state.rewind_native_optimizers(engine.raw)
        if self._state.optimizer is not None:
            self._state.progress.give_to(engine.raw)
            self._state.schedule.give_to(engine, portable.names_by_group(engine, self._weights), self._schedulers)
        listing.note_writing(weight.tensor for weight in self._weights.values() if weight.tensor is not None)
        engine.bookkeeping.restore_guard = None


def _kind_of(weight: Weight) -> str:
    tie = f", tied to {', '.join(map(repr, weight.names[1:]))}" if weight.names[1:] else ""
    return f"a {weight.kind} of {list(weight.shape)} in {weight.dtype}{tie}"


def _counts_of(saved: SavedWeight) -> dict[str, object]:
    return {key: value.item() if isinstance(value, torch.Tensor) else value for key, value in saved.counts.items()}


def _like(own: object, saved: object) -> object:
    """Return a saved number in the form in which this optimizer keeps it."""
    number = saved.item() if isinstance(saved, torch.Tensor) else saved
    if isinstance(own, torch.Tensor) and isinstance(number, int | float):
        return torch.full_like(own, number)
    return int(number) if type(own) is int and isinstance(number, float) else number


def _bytes_of(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.uint8)


@contextmanager
def _refuse(call: MethodCall) -> Iterator[None]:
    if call.engine.bookkeeping.restore_guard is not None:
        raise DeepSpeedCleanError(PARTLY_RESTORED)
    yield
