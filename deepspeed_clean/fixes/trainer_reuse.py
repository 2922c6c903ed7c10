"""Frees a transformers Trainer's last engine when it trains again: a search's next trial, or a second `train()`.

The Trainer destroys that engine and goes on using it, or keeps it while `model_init` loads the next model.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..engines import CONSTRUCTION, Call, registry, wrap
from ..integrations import transformers
from ..teardown import runner


def apply(undo: ExitStack) -> None:
    # transformers may be imported later, but before a Trainer has an engine to free.
    wrapped: list[type] = []
    late = undo.enter_context(ExitStack())

    def wrap_if_imported() -> None:
        for kind in transformers.TRAINER.classes():
            if kind not in wrapped:
                wrap(late, kind, "train", _train)
                wrapped.append(kind)

    @contextmanager
    def on_new_engine(call: Call) -> Iterator[None]:
        wrap_if_imported()
        yield

    wrap_if_imported()
    CONSTRUCTION.observe(undo, on_new_engine)


def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_deepspeed_enabled:
        if getattr(trainer, "deepspeed", None) is not None:
            _release_main_engines(trainer)
        if trainer.model_init is not None and getattr(trainer, "model", None) is not None:
            _drop_model(trainer)
    return original(trainer, *args, **kwargs)


def _release_main_engines(trainer: Any) -> None:
    # A new ZeRO-3 engine takes shards, and they need no collective: the last trial may have failed on one rank.
    for engine in registry.unreleased(transformers.main_engines(trainer)):
        runner.tear_down(engine, weights="sharded")
    transformers.forget_main_engines(trainer)
    transformers.resume(trainer)


def _drop_model(trainer: Any) -> None:
    model = weakref.ref(trainer.model)
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = None
    if model() is not None and gc.isenabled():
        gc.collect()
