"""The copy loop gives what `copy_` gives, whichever way a pair takes."""

import random

import pytest
import torch

from deepspeed_clean.memory import copying, host_buffer

from rig import measure
from rig.measure import MIB
from rig.ranks import HAS_GPU

PLACES = ["cpu", *["cuda", "cuda", "pinned"] * HAS_GPU]
SIZES = [0, 1, 1000, MIB // 4, MIB + 3, 2 * MIB, 3 * MIB - 1]


def tensor_in(place, numel, dtype, draw):
    start = draw.choice([0, 1, 777])
    values = torch.randn(2 * numel + start, device="cpu" if place == "pinned" else place).to(dtype)
    values = (values.pin_memory() if place == "pinned" else values)[start:]
    return values[::2] if draw.random() < 0.15 else values[:numel]


@pytest.mark.parametrize("seed", range(2))
def test_random_pairs_arrive_in_order_and_nothing_stays(ranks, seed):
    draw, pairs = random.Random(seed), []
    copying._AHEAD = 8 * MIB
    with torch.inference_mode(bool(seed)):
        for numel in draw.choices(SIZES, k=40):
            dtypes = draw.choice([[torch.bfloat16] * 2, [torch.float32] * 2, [torch.float32, torch.bfloat16]])
            pairs.append(tuple(tensor_in(draw.choice(PLACES), numel, dtype, draw) for dtype in dtypes))
        threads = measure.resources()["threads"]
        with copying.Copier() as copier:
            for filled, (target, source) in zip(copier.copy(pairs), pairs, strict=True):
                assert filled is target and target.equal(source.to(target))
    assert not host_buffer.pinned_bytes() and measure.resources()["threads"] <= threads + HAS_GPU


def test_a_conjugate_view_is_copied_by_its_values(ranks):
    source = torch.randn(MIB, dtype=torch.complex64).conj()
    copying.copy([(target := torch.empty_like(source), source)])
    assert target.equal(source)


@pytest.mark.gpu
def test_it_waits_for_what_the_callers_stream_has_queued(ranks):
    target = torch.zeros(16 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.zeros(16 * MIB, device="cuda")
        torch.cuda._sleep(10**9)
        copying.copy([(target, source.fill_(2))])
    assert (target == 2).all()
