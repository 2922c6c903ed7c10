"""Bytes in a file that has no name. Its space is free again with the last view, or when the process ends."""

import ctypes
import errno
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch

from .._compat import HOST
from ..errors import DoesNotFitError, SaveError
from ..memory import capacity, host_buffer, remapping
from ..memory.copying import Copier

_PIECE = 64 * 2**20


def prepare(folder: Path, nbytes: int) -> None:
    """Make the folder, and raise unless it has room."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        capacity.require("Sleep", capacity.demand({folder: nbytes}))
    except OSError as error:
        raise SaveError(f"{folder} cannot be used: {error}.") from None


def write(folder: Path, sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Write runs of bytes, and return tensors that read them from the file.

    Writing to one does not change the file.
    """
    sizes = list(map(len, sources))
    with _file_of(folder, sources) as descriptor:
        mapping = mmap.mmap(descriptor, host_buffer.size_for(sizes), flags=mmap.MAP_PRIVATE | remapping.NO_RESERVE)
    return host_buffer.slots_in(torch.frombuffer(mapping, dtype=torch.uint8), sizes)


def write_pages(folder: Path, sources: Sequence[torch.Tensor]) -> list[remapping.Pages]:
    """Write runs of whole pages, and return a mapping of the file for each."""
    offsets = itertools.accumulate(map(len, sources), initial=0)
    with _file_of(folder, sources) as descriptor:
        return [remapping.Pages(len(source), descriptor, at) for source, at in zip(sources, offsets, strict=False)]


@contextmanager
def _file_of(folder: Path, sources: Sequence[torch.Tensor]) -> Iterator[int]:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            _write(file, sources)
            file.flush()
            os.fdatasync(file.fileno())  # A full disk may show only now.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield file.fileno()
    except OSError as error:
        kind = DoesNotFitError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else SaveError
        raise kind(f"The state could not be written in {folder}: {error}.") from None


def _write(file: IO[bytes], sources: Sequence[torch.Tensor]) -> None:
    """Write the file by system calls. Through a mapping, a full disk would kill the process."""
    on_device = [len(source) for source in sources if not source.is_cpu]
    bounce = torch.empty(min(max(on_device, default=0), _PIECE), dtype=torch.uint8, device=HOST)
    with Copier() as copier:
        for source in sources:
            for piece in source.split(_PIECE):
                if not piece.is_cpu:
                    (piece,) = copier.copy([(bounce[: len(piece)], piece)])
                # `numpy()` would mark the storage as one that can never be moved.
                file.write((ctypes.c_char * len(piece)).from_address(piece.data_ptr()))
            file.write(bytes(host_buffer.size_for([len(source)]) - len(source)))
