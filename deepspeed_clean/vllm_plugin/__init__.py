"""The receiving end of `send_weights()`, which runs in vLLM's workers.

vLLM loads this plugin in each of its processes, and it only adds one method to the workers. So it imports nothing
before that is called, and never DeepSpeed. Arguments and results are plain values, as vLLM's safe serialization needs.
"""

import importlib
from types import ModuleType
from typing import Any

import wrapt

METHOD = "deepspeed_clean_receive"


class WorkerExtension:
    """For vLLM's `worker_extension_cls`, where its plugins are switched off."""

    def deepspeed_clean_receive(self, action: str, *args: object) -> dict[str, Any]:
        receiver = importlib.import_module(f"{__name__}.receiver")
        return receiver.handle(self, action, args)  # type: ignore[no-any-return]


def register() -> None:
    wrapt.register_post_import_hook(_extend, "vllm.v1.worker.worker_base")


def _extend(module: ModuleType) -> None:
    setattr(module.WorkerBase, METHOD, WorkerExtension.deepspeed_clean_receive)
