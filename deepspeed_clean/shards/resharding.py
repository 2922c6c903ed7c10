"""Moving tensors from one division among the ranks to another, through a buffer of a bucket's size."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._compat import distributed
from ..distributed import RankAgreement
from ..memory.copying import Copier, Pair
from .gather import Gather, in_runs, in_step
from .sharded import ShardedTensor

BUCKET_BYTES = 32 * 2**20


class Move(NamedTuple):
    """A tensor, and the places that are to get it. Each is either on every rank, or divided among all."""

    source: ShardedTensor
    targets: Sequence[ShardedTensor]


class _Piece(NamedTuple):
    move: Move
    span: range


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _cut(tensor: ShardedTensor, span: range) -> torch.Tensor:
    """Return these elements, which this rank has."""
    start = tensor.span(tensor.rank).start
    return tensor.own_elements()[span.start - start : span.stop - start]


def _pairs(move: Move, span: range, values: torch.Tensor) -> Iterator[Pair]:
    for target in move.targets:
        if shared := _overlap(span, target.span(target.rank)):
            yield _cut(target, shared), values[shared.start - span.start : shared.stop - span.start]


def _is_needed_elsewhere(piece: _Piece, owner: int) -> bool:
    spans = ((target.ranks, target.span(owner)) for target in piece.move.targets)
    return any(ranks == 1 or len(_overlap(piece.span, span)) < len(piece.span) for ranks, span in spans)


def _pieces_of(moves: Sequence[Move], owner: int, limit: int) -> Iterator[_Piece]:
    """Yield what a rank has of the divided tensors, cut where its own parts of the targets begin and end."""
    for move in moves:
        if move.source.ranks > 1 and (span := move.source.span(owner)):
            own = (target.span(owner) for target in move.targets if target.ranks > 1)
            cuts = {at for each in own for at in (each.start, each.stop) if at in span}
            cuts |= {*span[:: max(limit // move.source.dtype.itemsize, 1)], span.stop}
            yield from (_Piece(move, range(*ends)) for ends in itertools.pairwise(sorted(cuts)))


def _as_tensor(piece: _Piece) -> ShardedTensor:
    source, span = piece.move.source, piece.span
    return replace(
        source, read=lambda: _cut(source, span), offset=source.offset + span.start, shape=torch.Size([len(span)])
    )


def reshard(moves: Sequence[Move], agreement: RankAgreement, take: Callable[[Iterator[Pair]], object]) -> None:
    """Needs every rank. Calls `take` with parts of this rank's targets, each with the values that belong there.

    What a rank has already does not travel. Of the rest, every rank sends equally much in each all-gather.
    """
    ranks, limit = len(agreement.ranks), BUCKET_BYTES // len(agreement.ranks)
    whole = (_Piece(move, move.source.span(0)) for move in moves if move.source.ranks == 1)
    own = (each for each in _pieces_of(moves, agreement.rank, limit) if not _is_needed_elsewhere(each, agreement.rank))
    for piece in itertools.chain(whole, own):
        take(_pairs(piece.move, piece.span, _cut(piece.move.source, piece.span)))

    def sent_by(owner: int) -> Iterator[list[_Piece]]:
        sent = (each for each in _pieces_of(moves, owner, limit) if _is_needed_elsewhere(each, owner))
        return in_runs(((each, len(each.span) * each.move.source.dtype.itemsize) for each in sent), limit)

    with Copier() as copier:
        for batches in itertools.zip_longest(*map(sent_by, range(ranks)), fillvalue=list[_Piece]()):
            if pieces := [piece for batch in batches for piece in batch]:
                arrived = _all_gather(pieces, agreement, limit, copier)
                for piece, values in zip(pieces, arrived, strict=True):
                    if values is not None:
                        take(_pairs(piece.move, piece.span, values))


def _all_gather(
    pieces: list[_Piece], agreement: RankAgreement, limit: int, copier: Copier
) -> list[torch.Tensor | None]:
    """Return the values of the pieces of which this rank needs a part."""
    group = dist.group.WORLD
    assert group is not None
    like = torch.empty(0, dtype=torch.uint8, device=distributed.device_of(group))
    arrived = [
        like.new_empty(len(span), dtype=move.source.dtype)
        if any(_overlap(span, target.span(target.rank)) for target in move.targets)
        else None
        for move, span in pieces
    ]
    gather = Gather(group, list(map(_as_tensor, pieces)), agreement.timeout, False, limit)
    with in_step([gather], agreement):
        agreement.agree("gather a bucket")
        gather.run(iter(arrived), int, copier)
    return arrived
