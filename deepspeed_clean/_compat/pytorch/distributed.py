"""The private functions and attributes of `torch.distributed`."""

import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch._C._distributed_c10d import Store as Store

from .. import accelerator

_c10d: Any = dist.distributed_c10d


def shared_store(prefix: str, store: Store | None = None) -> Store:
    """Return a corner of the key-value store through which the ranks found each other."""
    return PrefixStore(f"deepspeed_clean/{prefix}", _c10d._get_default_store() if store is None else store)


def store_of(group: dist.ProcessGroup) -> object:
    """Return what keeps a group's store open. Before PyTorch 2.9 that is the group itself."""
    return group.get_group_store() if hasattr(group, "get_group_store") else group


def next_group_number() -> int:
    """Return the next group's name, which is also the prefix of its keys in the store."""
    return int(_c10d._world.group_count)


def set_next_group_number(number: int) -> None:
    _c10d._world.group_count = number


def is_alive(group: Any) -> bool:
    return group in _c10d._world.pg_map


def device_of(group: dist.ProcessGroup) -> torch.device:
    """Return where the group's backend wants its tensors. `get_backend` says only how the backend was spelled."""
    device = accelerator.device()
    has_backend = torch.device(device.type) in group._device_types
    return device if has_backend and _backend_name(group, device) != "gloo" else accelerator.HOST


def _backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    return str(group._get_backend(device).name())


def is_gloo(group: Any) -> bool:
    return device_of(group) == accelerator.HOST


def operations_issued(group: Any) -> int | None:
    """Return how many collectives this rank has started on the group, where the backend counts them.

    Gloo counts each `send` and `recv` too, those inside `monitored_barrier` included.
    """
    if _backend_name(group, device_of(group)) not in ("gloo", "nccl"):
        return None
    return int(group._get_backend(device_of(group))._get_sequence_number_for_group())


def has_running_gloo_collective(groups: Collection[Any]) -> bool:
    """Return whether PyTorch's flight recorder knows of an unfinished collective.

    It can be switched off, and covers gloo only since PyTorch 2.8.
    """
    if (dump := getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)) is None:
        return False

    def record(entries: bool) -> Any:
        return pickle.loads(dump(entries, False, True))

    statuses = record(False).get("pg_status", {}).values() if groups else ()
    if all(status["last_enqueued_collective"] == status["last_completed_collective"] for status in statuses):
        return False
    names = {group.group_name for group in groups}
    return any(
        not entry["retired"] and entry["process_group"][0] in names for entry in record(True).get("entries", ())
    )


def start_all_gather(output: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> Any:
    if isinstance(group, _c10d.ProcessGroupGloo):
        return group._allgather_base(output, part)
    # PyTorch 2.13 renamed the function.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(output, part, group=group, async_op=True)


def connect_privately(store: Store, rank: int, size: int, seconds: float) -> object:
    """Needs every rank of the new group, and no other. It is a gloo group of which PyTorch keeps no record."""
    # Gloo waits in the store, which holds up that connection's other calls. Before PyTorch 2.8 there is no other.
    connection = store.clone() if hasattr(store, "clone") else store
    group = _c10d.ProcessGroupGloo(connection, rank, size, timedelta(seconds=seconds))
    group.barrier().wait()
    store.delete_key(f"0/{rank}")  # This rank's address.
    return group


@contextmanager
def watchdog_delayed(group: dist.ProcessGroup, seconds: float) -> Iterator[None]:
    """Make NCCL's watchdog, which ends the process when a collective is late, wait longer for those in this block."""
    backend = group._get_backend(device_of(group))
    if type(backend).__name__ != "ProcessGroupNCCL":
        yield
        return
    usual = backend.options._timeout
    backend._set_default_timeout(usual + timedelta(seconds=seconds))
    try:
        yield
    finally:
        backend._set_default_timeout(usual)
