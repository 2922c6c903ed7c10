"""Python runs this first under `deepspeed-clean run`, in the script's process and in those that it starts.

It patches DeepSpeed when the script imports it, and no sooner: scripts set their devices before that import.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


def _patch(deepspeed: ModuleType) -> None:
    if importlib.util.find_spec("deepspeed_clean") is None:
        print(f"deepspeed-clean: not installed for {sys.executable}, so DeepSpeed runs unpatched.", file=sys.stderr)
        return
    importlib.import_module("deepspeed_clean").patch(skip=os.environ.get("DEEPSPEED_CLEAN_SKIP", "").split())
    if mode := os.environ.get("DEEPSPEED_CLEAN_WATCH"):
        importlib.import_module("deepspeed_clean.watching").watch_every_engine(remedy=mode == "remedy")
    if os.environ.get("DEEPSPEED_CLEAN_SPLIT_BATCHES"):
        importlib.import_module("deepspeed_clean.recovery.splitting").split_for_every_trainer()


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if importlib.util.find_spec("wrapt") is not None:  # A process that the script starts may run another Python.
        importlib.import_module("wrapt").register_post_import_hook(_patch, "deepspeed")
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _start()
