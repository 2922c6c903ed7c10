"""Changing the memory behind a storage, so that every tensor that views it follows.

An action is a built-in function with its arguments. Running it runs no Python code.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch.multiprocessing.reductions import StorageWeakRef

BuiltinCall = Callable[[], object]

CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
CAN_FORBID_ACCESS = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")  # Since PyTorch 2.6.


class WeakRef(StorageWeakRef):
    """One that may last until the interpreter ends. There, PyTorch 2.4's own prints an error."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            super().__del__()


def key_of(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """Return a view that does not keep the memory alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def swapping(first: torch.UntypedStorage, second: torch.UntypedStorage, helper: ModuleType | None) -> BuiltinCall:
    """Return the action that swaps two storages' memory, and whether access to it is forbidden.

    Without the helper it needs `CAN_SWAP`.
    """
    if helper is None:
        return partial(first._swap_data_ptr_, second)  # type: ignore[attr-defined]
    return partial(helper.swap_data, first._cdata, second._cdata)


def forbidding_access(storage: torch.UntypedStorage, message: str) -> BuiltinCall:
    """Return the action after which every kernel and copy that is given the storage raises."""
    return partial(torch._C._set_storage_data_ptr_access_error_msg, storage._cdata, message)


def was_sent_to_another_process(storage: torch.UntypedStorage) -> bool:
    """Return whether another process may see the storage.

    Sending GPU memory gives it a deleter that waits for the receiver.
    """
    if storage.device.type != "cuda":
        return bool(storage.is_shared())
    return storage.resizable() and not torch._C._has_Standard_Deleter(storage._cdata)
