"""The cure for ZeRO-3 parameters that were left gathered: partitioning them again."""

from typing import Any

import torch.distributed as dist

from ..._compat import anatomy, blocks, methods, partitions, pytorch
from ...ranks import RankAgreement
from ...weights import zero3
from ..judging.gathered import Gathered

_SECONDS = 10


def repartition(gathered: Gathered, engine: Any, refused: set[int | None]) -> bool:
    """Needs every rank, but waits only briefly. Returns whether it released any parameter, and updates `refused`.

    A rank that alone released a parameter would later gather it alone, and hang. So the ranks agree on each.
    """
    left = {partitions.number_of(param): param for param in gathered.left()}
    refused.intersection_update(left)
    if left.keys() == refused or pytorch.is_backward_running():
        return False
    params, own = list(left.values()), set(anatomy.parameters_of(engine))
    busy = {param for block in blocks.open_on(params) for param in blocks.parameters_of(block)}
    # This model is about to start. Another may be in the middle of its forward pass, and calling this one.
    busy.update(param for param in params if param not in own and partitions.is_in_use(param))
    ready = [key for key, param in left.items() if param not in busy and zero3.matches_its_shard(param)]
    groups = filter(None, set(map(partitions.group_of, params)))
    ranks = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    agreement = RankAgreement(ranks, _SECONDS, "watch(remedy=True)", channel="watch/")
    point = f"forward {gathered.forwards} after step {methods.updates(engine)}"
    agreed = set(agreement.agree(point, ready, lambda each: list(set(ready).intersection(*each.values()))))
    for number in agreed:
        zero3.repartition(left[number], write=False)
    refused.update(left)
    refused.difference_update(agreed)
    return bool(agreed)
