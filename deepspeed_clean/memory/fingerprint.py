"""A number that changes when some tensors' bits do. It reads them once, and its memory does not grow with them.

The bytes are laid out in rows of 64-bit words, and the columns' sums are hashed. A change within the length of one row
always changes a sum. That length is prime, so that moving a weight's rows or heads moves their words to other columns.
"""

from collections.abc import Iterable, Iterator

import torch

_ROW = 2**19 - 1
_ODD = 0x2545F4914F6CDD1D


def of(tensors: Iterable[torch.Tensor]) -> int:
    """Return the fingerprint of contiguous tensors on one device."""
    pieces = [piece for tensor in tensors for piece in _words(tensor) if len(piece)]
    if not pieces:
        return 0
    width, column = min(sum(map(len, pieces)), _ROW), 0
    sums = torch.arange(width, dtype=torch.int64, device=pieces[0].device).mul_(_ODD)
    for piece in pieces:
        head, rest = piece[: width - column], piece[width - column :]
        rows, left = divmod(len(rest), width)
        sums[column : column + len(head)].add_(head)
        if rows:
            sums.add_(rest[: rows * width].view(rows, width).sum(0))
        if left:
            sums[:left].add_(rest[-left:])
        column = (column + len(piece)) % width
    sums.bitwise_xor_(sums >> 29).mul_(_ODD)  # In a plain sum, two flipped signs would cancel.
    return int(sums.bitwise_xor_(sums >> 31).sum())


def _words(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the aligned words of a tensor, and the bytes before and after them."""
    data = tensor.detach().view(-1).view(torch.uint8)
    start = min(-int(data.storage_offset()) % 8, len(data))
    stop = start + (len(data) - start) // 8 * 8
    yield data[:start]
    if stop > start:
        yield data[start:stop].view(torch.int64)
    yield data[stop:]
