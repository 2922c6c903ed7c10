"""Has a transformers Trainer stream its weights when it saves them, and load only those for its best model.

Otherwise each rank copies the whole model for each checkpoint, ZeRO-3 needs a flag, and the best model is loaded with
all its optimizer state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from .._compat import HOST
from ..distributed import hosts
from ..distributed.protocol import RankFailedError
from ..engine import extra_state, support
from ..engine.events import apply_on_import, wrap
from ..engine.model import Model
from ..engine.operation import Operation, operation
from ..engine.view import engines_among
from ..errors import OptionError
from ..integrations import overrides, peft_adapters, training_arguments
from ..weights import load_weights, saving, streaming
from ..weights.streaming import StreamOptions

if TYPE_CHECKING:
    from transformers import Trainer


def apply(undo: ExitStack) -> None:
    apply_on_import(undo, "transformers.trainer", _wrap_trainer)


def _wrap_trainer(undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, module.Trainer, "create_accelerator_and_postprocess", _create_accelerator)
    wrap(undo, module.Trainer, "save_model", _save_model)
    wrap(undo, module.Trainer, "_load_best_model", _load_best_model)


def _create_accelerator(original: Callable[..., None], trainer: Trainer, /) -> None:
    with training_arguments.hiding(trainer.args, "save_only_model"):
        original(trainer)


def _model_of(trainer: Trainer) -> Model | None:
    """Return the model with its running engine, if this package can read its weights."""
    engines = engines_among([getattr(trainer, "deepspeed", None)]) if trainer.is_deepspeed_enabled else []
    if not (engines and engines[0].is_running):
        return None
    return None if support.refusal("save_weights()", model := Model.of(engines[0].raw)) else model


def _has_own_format(trainer: Trainer, model: Model) -> bool:
    """Return whether a subclass, or an option, decides on what is written."""
    savers = (type(trainer)._save, getattr(type(model.module), "save_pretrained", None))
    is_stock = all(getattr(each, "__module__", "").startswith(("transformers.", "peft.")) for each in savers)
    return not (is_stock and getattr(trainer.args, "save_safetensors", True))


def _save_model(
    original: Callable[..., None], trainer: Trainer, /, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    if (model := _model_of(trainer)) is None:
        original(trainer, output_dir, _internal_call)
        return
    folder, args = trainer.args.output_dir if output_dir is None else output_dir, trainer.args
    options = StreamOptions(None, False, False, args.ddp_timeout)
    # Below ZeRO-3 a rank has all the weights, and programs call this on rank 0 alone.
    ranks = hosts.all_ranks() if model.running[0].stage == 3 or model.splits else ()
    if ranks or args.should_save:
        with operation("save_model()", options.timeout, is_local=not ranks) as call:
            state = _stream(call, trainer, model, Path(folder), ranks, options)
        if args.should_save:
            with contextlib.nullcontext() if state else _without_weights(model):
                trainer._save(folder, state_dict=state)
    if args.push_to_hub and not _internal_call:
        revision = {"revision": args.hub_revision} if hasattr(args, "hub_revision") else {}
        trainer.push_to_hub(commit_message="Model save", **revision)


def _stream(
    call: Operation, trainer: Trainer, model: Model, folder: Path, ranks: Sequence[int], options: StreamOptions
) -> dict[str, object]:
    """Write the weights. Where the Trainer has to, return them instead, to the ranks that write."""
    save = None
    if not (_has_own_format(trainer, model) or trainer.args.save_on_each_node):
        with contextlib.suppress(OptionError):
            save = saving.prepare(model, options)
    if save is not None:
        saving.write(call, model, save._replace(may_mix=True), folder, ranks, options)
        if trainer.args.should_save and (write_card := getattr(model.module, "create_or_update_model_card", None)):
            write_card(str(folder))
        return {}
    units = streaming.units_of(model, options)
    if peft_adapters.names_of(model.module):
        wanted = set(peft_adapters.parameters_to_save(model.module, "auto"))
        tensors = ((unit, unit.inputs[0].tensor) for unit in units)
        units = [
            unit
            for unit, each in tensors
            if each is None or each in wanted or each.requires_grad or unit.inputs[0].kind == "buffer"
        ]
    planned = streaming.plan(model, units, options)
    channel = streaming.open_stream(call, "iter_weights()", model, ranks, planned, options)
    values = dict(streaming.pairs(model, planned, channel, HOST if trainer.args.should_save else None))
    state: dict[str, object] = {name: values[each.name] for each in planned.outputs if values for name in each.names}
    if not hasattr(model.module, "save_pretrained"):  # The Trainer hands these to safetensors, which refuses a tie.
        state |= {name: values[each.name].clone() for each in planned.outputs if values for name in each.names[1:]}
    return state | extra_state.objects_in(model.module)


@contextlib.contextmanager
def _without_weights(model: Model) -> Iterator[None]:
    """Let the Trainer save what goes with the weights: the tokenizer and the arguments."""
    try:
        overrides.put(model.module, "save_pretrained", lambda *args, **kwargs: None)
        yield
    finally:
        overrides.remove(model.module, "save_pretrained")


def _load_best_model(original: Callable[..., None], trainer: Trainer, /) -> None:
    model, has_whole_state = _model_of(trainer), not trainer.args.save_only_model
    if model is None or (has_whole_state and _has_own_format(trainer, model)):
        original(trainer)
        return
    try:
        load_weights(trainer.deepspeed, trainer.state.best_model_checkpoint, timeout=trainer.args.ddp_timeout)
    except (OptionError, RankFailedError):  # Nothing has changed. Perhaps a host does not see rank 0's files.
        if not has_whole_state:
            raise
        original(trainer)
