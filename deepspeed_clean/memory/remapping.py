"""Changing the pages behind an address in host memory, so that every pointer to them stays valid."""

import ctypes
import mmap
import os
from functools import partial

import torch

from .._compat.pytorch.storages import BuiltinCall

NO_RESERVE = 0x4000  # The mapping may be larger than the machine's memory. Python names this from 3.13 on.
_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 0x3
_FAILED = ctypes.c_void_p(-1).value
_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mremap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_void_p


def whole_pages(values: torch.Tensor) -> torch.Tensor:
    """Return the part of these bytes that shares no page with other memory."""
    rest = values[-values.data_ptr() % mmap.PAGESIZE :]
    return rest[: len(rest) - len(rest) % mmap.PAGESIZE]


class Pages:
    """A private mapping, of a file or of new memory, that can take the place of other pages.

    It is made elsewhere and then moved. A `mmap` at the address itself can fail after it has dropped the old pages.
    """

    def __init__(self, nbytes: int, descriptor: int = -1, offset: int = 0) -> None:
        self._moves: list[int] = []
        flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if descriptor < 0 else NO_RESERVE)
        self.nbytes, self.address = nbytes, _libc.mmap(None, nbytes, _ACCESS, flags, descriptor, offset)
        if self.address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def replacing(self, target: torch.Tensor) -> BuiltinCall:
        """Return the action that puts these pages behind the target, whose values they must have."""
        arguments = self.address, self.nbytes, self.nbytes, _MREMAP_TO_ADDRESS, target.data_ptr()
        return partial(self._moves.extend, map(_libc.mremap, *zip(arguments)))

    def __del__(self) -> None:
        if getattr(self, "address", _FAILED) != _FAILED and self._moves in ([], [_FAILED]):
            _libc.munmap(self.address, self.nbytes)


def clear(pages: torch.Tensor) -> None:
    """Put zeroed memory behind whole pages, in place of a file."""
    if len(pages):
        _libc.mmap(pages.data_ptr(), len(pages), _ACCESS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
