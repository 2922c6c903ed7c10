"""One side of `deepspeed-clean check`, run in a process of its own: `check_side stock|patched RESULT_FILE`."""

import gc
import platform
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from .. import __version__
from .._compat import HOST, accelerator
from ..fixes import patch
from ..memory import readings
from ..reports import CheckReport, CheckRun

_LIMIT_BYTES = 2 * 2**20
_CYCLES = 3
_LAYERS = 8
_WIDTH = 1024
_OFFLOAD = {"device": "cpu", "pin_memory": True}
CONFIGURATIONS: dict[str, dict[str, object]] = {
    "ZeRO-0": {"stage": 0},
    "ZeRO-1": {"stage": 1},
    "ZeRO-2": {"stage": 2},
    "ZeRO-2, optimizer offload": {"stage": 2, "offload_optimizer": _OFFLOAD},
    "ZeRO-3": {"stage": 3},
    "ZeRO-3, both offloads": {"stage": 3, "offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD},
}


def _dtype() -> torch.dtype:
    return torch.bfloat16 if deepspeed.get_accelerator().is_bf16_supported() else torch.float32


def _fingerprint(model: nn.Module) -> list[int]:
    return [hash(param.detach().cpu().view(torch.uint8).numpy().tobytes()) for param in model.parameters()]


def _cycle(zero: dict[str, object], patched: bool) -> tuple[list[object], nn.Module, bool]:
    """Train and destroy one engine. Returns the user's handles, the model, and whether it has the trained weights."""
    model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": _dtype() == torch.bfloat16},
        "zero_optimization": {**zero, "reduce_bucket_size": 2 * _WIDTH**2},
        "zero_force_ds_cpu_optimizer": False,  # PyTorch's optimizer needs no compiler.
    }
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    for _ in range(2):
        loss = engine(torch.randn(2, _WIDTH, dtype=_dtype(), device=engine.device)).float().square().mean()
        engine.backward(loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        trained = _fingerprint(model)
    if patched:
        engine.destroy(full=True)
    else:
        engine.destroy()
        gc.collect()
        accelerator.empty_cache()
    return [engine, optimizer, loss], model, _fingerprint(model) == trained


def _measure(name: str, patched: bool) -> CheckRun:
    gc.collect()
    kept, left, intact = [], [], True
    for _ in range(_CYCLES):
        start = readings.live_bytes()
        handles, model, whole = _cycle(CONFIGURATIONS[name], patched)
        kept.append((handles, model))
        intact &= whole
        gc.collect()
        left.append(readings.live_bytes() - start - _weights_bytes())
    return CheckRun(configuration=name, patched=patched, left_bytes=tuple(left), weights_intact=intact)


def _weights_bytes() -> int:
    return _LAYERS * _WIDTH * (_WIDTH + 1) * _dtype().itemsize


def run(patched: bool) -> CheckReport:
    if patched:
        patch()
    gc.freeze()  # The many collections below then skip the imported modules.
    runs = []
    for name, zero in CONFIGURATIONS.items():
        _cycle(zero, patched)  # Imports and kernels that load on first use are no leak.
        runs.append(_measure(name, patched))
    device = accelerator.device()
    return CheckReport(
        versions={
            "deepspeed-clean": __version__,
            "deepspeed": deepspeed.__version__,
            "torch": torch.__version__,
            "python": platform.python_version(),
        },
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper(),
        weights_bytes=_weights_bytes(),
        limit_bytes=_LIMIT_BYTES,
        runs=tuple(runs),
        passed=all(each.weights_intact and max(each.left_bytes) <= _LIMIT_BYTES for each in runs),
    )


def main(side: str, result: str) -> None:
    accelerator.skip_shared_memory_collective()
    on_cpu = accelerator.device() == HOST
    backend = "gloo" if on_cpu else deepspeed.get_accelerator().communication_backend_name()
    dist.init_process_group(backend, f"file://{result}.store", rank=0, world_size=1)
    Path(result).write_text(run(patched=side == "patched").model_dump_json())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
