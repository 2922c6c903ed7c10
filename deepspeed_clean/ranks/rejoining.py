"""Letting the ranks meet again after `destroy_process_group()`, as a second LLaMA-Factory run has them do.

PyTorch numbers a new world's groups from 0 again. The rendezvous store has outlived the old world, in torchrun's agent
or on rank 0, so a quick rank reads its peers' old addresses, and crashes or hangs.
"""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from .._compat import distributed, group_caches

_NUMBERS_PER_WORLD = 1_000_000

_worlds = itertools.count(1)
_kept_stores: list[Any] = []


def prepare(engines: Iterable[Any]) -> None:
    """Needs every rank, and waits for none. Call it before these engines are released."""
    has_ended = not dist.is_initialized() and group_caches.has_had_a_world() and not distributed.next_group_number()
    if has_ended and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.set_next_group_number(next(_worlds) * _NUMBERS_PER_WORLD)
        # Rank 0's server ends with the last group, and a quick rank may have connected to it again by then.
        if groups := group_caches.of_engines(engines) | group_caches.cached():
            _kept_stores[:] = [distributed.store_of(groups.pop())]
