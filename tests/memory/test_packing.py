"""Which tensors are repacked on a GPU."""

import pytest
import torch

from deepspeed_clean.teardown import packing

from rig.measure import MIB
from rig.training import device


def test_only_segments_that_moving_would_free_are_repacked():
    def segment(pool, *used):
        blocks = [{"address": address, "state": "active_allocated"} for address in used]
        return {"segment_pool_id": pool, "total_size": 100, "active_size": 10 * len(used), "blocks": blocks}

    segments = [segment((0, 0)), segment((0, 1), 1), segment((0, 0), 2), segment((0, 0), 3, 4)]
    assert packing._alone_in_gappy_segments(segments, {1, 2, 3}) == ([2], 90)


@pytest.mark.gpu
def test_weights_in_a_private_pool_stay_where_they_are(ranks):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.ones(2 * MIB, dtype=torch.uint8, device=device()) for _ in range(40)]
    tensors = tensors[::10]
    addresses = [tensor.data_ptr() for tensor in tensors]
    packing.close_gaps(tensors, device(), 2**40)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
