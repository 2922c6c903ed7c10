"""A vLLM `LLM` as the sender of weights sees it, in this process or in its own. Each call to it has a deadline."""

import contextlib
import itertools
import mmap
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict, TypeVar

import torch

from .. import vllm_plugin
from ..distributed.deadlines import Task
from ..engine.listing import Weight
from ..errors import GeneratorError, OptionError
from ..memory import copying, host_buffer
from .framework import imported

T = TypeVar("T")
Named = tuple[str, torch.Tensor]

_NO_PLUGIN = (
    "vLLM's workers have not loaded this package's plugin. Install deepspeed_clean where they run, and list it in "
    "VLLM_PLUGINS if that is set. Or pass worker_extension_cls='deepspeed_clean.vllm_plugin.WorkerExtension' to LLM()."
)


class Rehearsal(TypedDict):
    """What one worker would do with the weights."""

    rank: int
    ranks: int
    taken: list[int]  # The elements of each.
    lacking: list[str]  # The parameters that it would get no values for.


def _entry(name: str, dtype: torch.dtype, shape: Sequence[int]) -> tuple[str, str, list[int]]:
    return name, str(dtype).removeprefix("torch."), list(shape)


class Generator:
    def __init__(self, llm: Any, timeout: float) -> None:
        if not issubclass(type(llm), imported("vllm.entrypoints.llm:LLM")):
            raise OptionError(f"llm must be a vLLM LLM, or None on a rank that has none, not {type(llm).__name__}.")
        self._llm, self._timeout = llm, timeout
        # In this process, its calls need this thread's device and stream, and cannot be given up on.
        self._runs_here = type(llm.llm_engine.engine_core).__name__ == "InprocClient"
        self._has_worker_here = self._runs_here and hasattr(llm.llm_engine.model_executor, "driver_worker")
        self._is_stalled = False

    @property
    def is_in_this_process(self) -> bool:
        return self._runs_here

    @property
    def ties_embeddings(self) -> bool:
        config = self._llm.model_config
        return bool(
            getattr(config.hf_text_config, "tie_word_embeddings", False)
            or getattr(config.hf_config, "tie_word_embeddings", False)
        )

    def _call(self, action: Callable[[], T]) -> T:
        task = None if self._runs_here else Task(action)
        if task is not None and not task.wait(0 if self._is_stalled else self._timeout):
            self._is_stalled = True
            raise GeneratorError(f"vLLM did not answer within the timeout of {self._timeout:g} s.")
        try:
            return action() if task is None else task.result()
        except Exception as error:
            if vllm_plugin.METHOD in str(error):
                raise OptionError(_NO_PLUGIN) from error
            raise GeneratorError(f"vLLM has failed: {type(error).__name__}: {error}") from error

    def _ask_workers(self, action: str, *args: object) -> list[Any]:
        replies = self._call(lambda: self._llm.collective_rpc(vllm_plugin.METHOD, args=(action, *args)))
        if error := next((reply["error"] for reply in replies if "error" in reply), None):
            if action == "check":
                raise OptionError(f"vLLM's model cannot take these weights: {error[:300]}.")
            raise GeneratorError(f"vLLM has failed: {error}")
        return [reply["result"] for reply in replies]

    def wake_weights(self) -> None:
        """Give a sleeping vLLM its memory for weights. Writing to it before that would end the process."""
        if self._call(self._llm.llm_engine.is_sleeping):
            self._call(lambda: self._llm.wake_up(tags=["weights"]))

    def check_idle(self) -> None:
        if self._llm.llm_engine.has_unfinished_requests():
            raise OptionError("vLLM has unfinished requests, which would mix old and new weights.")

    def rehearse(self, weights: Sequence[Weight]) -> list[Rehearsal]:
        return self._ask_workers("check", [_entry(each.name, each.dtype, each.shape) for each in weights])

    @contextlib.contextmanager
    def update(self, capacity: int) -> Iterator[Callable[[list[Named]], None]]:
        """Yield a function that sends a bucket of up to `capacity` bytes, as `host_buffer.size_for` counts them."""
        with contextlib.ExitStack() as stack:
            label, path, shared = f"deepspeed_clean-{uuid.uuid4().hex}", None, None
            if not self._has_worker_here:  # A file in memory that has no name, and ends with the last who has it open.
                stack.callback(os.close, descriptor := os.memfd_create(label))
                os.posix_fallocate(descriptor, 0, capacity)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
                shared = torch.frombuffer(mmap.mmap(descriptor, capacity), dtype=torch.uint8)
            try:
                self._ask_workers("start", path, label)
                yield lambda pairs: self._send(pairs, shared)
            except BaseException:
                with contextlib.suppress(GeneratorError):  # Until then its layers have no weights at all.
                    self._ask_workers("finish")
                raise
            self._ask_workers("finish")
        if self._call(self._llm.reset_prefix_cache) is False:
            raise GeneratorError("vLLM could not reset its prefix cache, which has results of the old weights.")

    def _send(self, pairs: list[Named], shared: torch.Tensor | None) -> None:
        if shared is None:
            counts = self._ask_workers("load", pairs)
        else:
            sizes = [tensor.nbytes for _, tensor in pairs]
            sources = (tensor.reshape(-1).view(torch.uint8) for _, tensor in pairs)
            copying.copy(zip(host_buffer.slots_in(shared, sizes), sources, strict=True))
            offsets = itertools.accumulate((host_buffer.size_for([size]) for size in sizes), initial=0)
            entries = [
                (*_entry(name, each.dtype, each.shape), at) for (name, each), at in zip(pairs, offsets, strict=False)
            ]
            counts = self._ask_workers("load_shared", entries)
        if min(counts) < len(pairs):
            raise GeneratorError(f"vLLM stopped reading before {pairs[min(counts)][0]!r}.")
