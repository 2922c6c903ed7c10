"""Shards and master weights that ZeRO-3 keeps on disk, and the files that they are in.

The files hold raw tensor data. They are read directly: after a failure the swappers' buffers may all be taken.
"""

import contextlib
import ctypes
import re
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import torch
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import (
    AsyncPartitionedParameterSwapper,
    PartitionedParamStatus,
)

from ... import heap

ParameterSwapper: TypeAlias = AsyncPartitionedParameterSwapper

_FINALIZER = "_deepspeed_clean_finalizer"


def read_file(path: str | Path, dtype: torch.dtype, start: int, numel: int) -> torch.Tensor:
    values = torch.empty(numel * dtype.itemsize, dtype=torch.uint8, device="cpu")
    with open(path, "rb") as file:
        file.seek(start * dtype.itemsize)
        if file.readinto(values.numpy().data) != len(values):
            raise OSError(f"The swap file {path} is shorter than the weights that it should hold.")
    return values.view(dtype)


def _write_file(path: str | Path, start: int, values: torch.Tensor) -> None:
    with open(path, "r+b") as file:
        file.seek(start * values.element_size())
        file.write(values.cpu().view(torch.uint8).numpy().data)


def swapper_of(param: torch.Tensor) -> ParameterSwapper:
    return vars(param).get("nvme_swapper")


def is_on_disk(param: torch.Tensor) -> bool:
    return (stored := vars(param).get("ds_tensor")) is not None and bool(stored.final_location == "nvme")


def read_shard(param: Any) -> torch.Tensor:
    stored, swapper = param.ds_tensor, param.nvme_swapper
    finish_transfers([param])
    if stored.status == PartitionedParamStatus.AVAILABLE:  # A step updates only the buffer then, not the file.
        in_buffer: torch.Tensor = stored.data.clone()
        return in_buffer
    return read_file(swapper.id_to_path[param.ds_id], swapper.dtype, 0, stored.ds_numel)


def write_shard(param: Any, values: torch.Tensor) -> None:
    finish_transfers([param])
    if param.ds_tensor.status == PartitionedParamStatus.AVAILABLE:
        param.ds_tensor.data[: len(values)] = values
    _write_file(param.nvme_swapper.id_to_path[param.ds_id], 0, values.to(param.nvme_swapper.dtype))


def write_master(wrapper: dict[str, Any], flat: Any, start: int, values: torch.Tensor) -> None:
    if flat.numel():
        flat.data[start : start + len(values)] = values
    if flat.ds_id in wrapper["optimizer_swapper"].swap_params_info:  # A small group stays in memory.
        _write_file(master_file(wrapper, flat), start, values.to(flat.dtype))


def mark_in_memory(param: Any) -> None:
    """Record that a shard has been given a storage of its own, and that its file no longer counts."""
    if is_on_disk(param):
        param.ds_tensor.status, param.ds_tensor.final_location = PartitionedParamStatus.AVAILABLE, None


def swappers_of(params: Iterable[torch.Tensor]) -> list[ParameterSwapper]:
    return list(dict.fromkeys(filter(None, map(swapper_of, params))))


def finish_transfers(params: Iterable[torch.Tensor]) -> None:
    for swapper in swappers_of(params):
        swapper.synchronize_reads()
        swapper.synchronize_writes()


def free_buffers_when_unused(params: Iterable[torch.Tensor]) -> None:
    """Have each page-locked buffer of a swapper go with its last view. Their allocator never frees."""
    for swapper in swappers_of(params):
        handle = swapper.aio_read_handle
        for buffer in (swapper.buffers, swapper.partitioned_swap_buffer):
            if buffer is None or not hasattr(handle, "is_pinned") or not handle.is_pinned(buffer):
                continue
            storage = buffer.untyped_storage()
            if _FINALIZER not in vars(storage):
                vars(storage)[_FINALIZER] = finalizer = weakref.finalize(storage, _unlock, handle, storage.data_ptr())
                finalizer.atexit = False


def _unlock(handle: Any, address: int) -> None:
    handle.free_cpu_locked_tensor(torch.frombuffer(ctypes.c_char.from_address(address), dtype=torch.uint8))


def parameter_file(param: Any) -> Path | None:
    path = swapper_of(param) and swapper_of(param).id_to_path.get(param.ds_id)
    return Path(path) if path else None


def master_file(wrapper: dict[str, Any], flat: Any) -> Path:
    return Path(wrapper["optimizer_swapper"].swap_folder, f"{flat.ds_id}.tensor.swp")


def optimizer_files(wrapper: dict[str, Any]) -> list[Path]:
    """Return the files of an optimizer's master weights, state and gradients. Others may have some in that folder."""
    swapper = wrapper.get("optimizer_swapper")
    if swapper is None or not swapper.swap_params_info:
        return []
    ids = "|".join(re.escape(str(key)) for key in swapper.swap_params_info)
    own = re.compile(rf"(\w+-)?({ids})(_gradient_\d+_\d+)?\.tensor\.swp")
    return [path for path in Path(swapper.swap_folder).glob("*.swp") if own.fullmatch(path.name)]


def move_files_aside(config: DeepSpeedConfig) -> None:
    """Move to safety the shards that other swappers keep in a folder which a new parameter swapper will wipe."""
    root = Path(config.zero_config.offload_param.nvme_path).resolve()
    for swapper in heap.instances(ParameterSwapper):
        folder = Path(vars(swapper).get("swap_folder", "/")).resolve()
        paths = vars(swapper).get("id_to_path", {})
        if folder.is_relative_to(root) and "-" not in folder.name and any(Path(p).exists() for p in paths.values()):
            swapper.synchronize_reads()
            swapper.synchronize_writes()
            safe = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
            for key, path in paths.items():
                paths[key] = str(safe / Path(path).name)
                with contextlib.suppress(FileNotFoundError):
                    Path(path).rename(paths[key])
            swapper.swap_folder = str(safe)
