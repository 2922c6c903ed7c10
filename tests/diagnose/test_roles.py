"""`memory_report` agrees with the allocators and with arithmetic."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import OptionError, RankError, memory_report

from rig import measure
from rig.leaks import warm_up
from rig.setups import one_and_two_ranks, over, two_ranks
from rig.training import Setup, batch

SIZES = {"width": 1000, "depth": 8}


@over(
    Setup(0),
    *(Setup(stage, offload=offload) for stage in (1, 2) for offload in ("", "optimizer")),
    *(Setup(3, offload=offload) for offload in ("", "optimizer", "both")),
    Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}}),
)
@one_and_two_ranks
@pytest.mark.sample(1)
def test_the_roles_add_up(ranks, setup):
    warm_up(setup)
    deepspeed_clean.release(setup.trained(width=SIZES["width"], depth=1).engine)
    start = measure.settled()
    run = setup.trained(**SIZES)
    count = sum(getattr(param, "ds_numel", param.numel()) for param in run.model.parameters() if param.requires_grad)
    share = count / (ranks if setup.stage else 1)

    for moment in ("after a step", "after a backward pass"):
        live = measure.settled() - start - measure.pinned_rounding()
        report = memory_report(run.engine)
        print(f"{moment}: {report.total / live:.3f} of the live bytes")
        assert report.total == pytest.approx(live, rel=0.05), (moment, live, str(report))
        assert report.roles["master_weights"] == pytest.approx(4 * share, rel=0.02), str(report)
        assert report.roles["optimizer_state"] == pytest.approx(8 * share, rel=0.02), str(report)
        assert report.roles["other"] < 0.01 * live, str(report)
        run.engine.backward(run.engine(batch()))
    assert report.roles["gradients"] >= 0.98 * 2 * share


@two_ranks
def test_gathered_parameters_have_their_own_role(ranks):
    run = Setup(3).trained(width=200)
    before, weight = memory_report(run.engine), run.model.layers[0].weight
    with deepspeed.zero.GatheredParameters([weight]):
        during, size = memory_report(run.engine), weight.nbytes
    assert during.roles == before.roles | {"gathered_parameters": before.roles["gathered_parameters"] + size}


def test_one_engine_or_all_and_each_storage_once(ranks):
    assert memory_report().total == 0
    first, second = Setup(2).trained(), Setup(3).trained(width=99)
    reader = Setup(0, optimizer="none").start(first.model)
    reports = [memory_report(each) for each in (first.engine, second.model, reader.engine, None)]
    assert [report.engines for report in reports] == [1, 1, 1, 3]
    assert reports[3].roles["weights"] == reports[0].roles["weights"] + reports[1].roles["weights"]
    assert reports[2].roles["weights"] == reports[0].roles["weights"]


def test_it_shows_what_each_kind_of_destroy_leaves_and_keeps_nothing_alive(ranks):
    run = Setup(2).trained()
    state = memory_report(run.engine).roles["optimizer_state"]
    run.engine.destroy()
    assert memory_report().roles["optimizer_state"] == state > 0

    assert deepspeed_clean.release(run.engine).survivors == ()
    report = memory_report(run.engine)
    assert report.total == report.roles["weights"] == measure.size_of([*run.model.parameters(), *run.model.buffers()])


@two_ranks
def test_ranks_meet_only_when_asked_to(ranks):
    run = Setup(3).trained(width=200)
    if dist.get_rank() == 0:
        assert list(memory_report().ranks) == [0]
        with pytest.raises(RankError, match=r"\[1\] did not join memory_report"):
            memory_report(merge_ranks=True, timeout=0.2)
    dist.barrier()

    own, merged = memory_report(run.engine), memory_report(run.engine, merge_ranks=True)

    assert merged.ranks[dist.get_rank()] == own.total
    assert merged.total == sum(merged.ranks.values())
    assert merged.roles["master_weights"] == 2 * own.roles["master_weights"]


def test_bad_arguments(ranks):
    with pytest.raises(OptionError, match="not SGD"):
        memory_report(torch.optim.SGD([torch.ones(1)]))
    with pytest.raises(OptionError, match="timeout"):
        memory_report(timeout=0)


@pytest.mark.gpu
def test_the_places_agree_with_the_device_and_pinned_allocators(ranks):
    setup = Setup(3, offload="both")
    warm_up(setup)
    device, pinned = torch.cuda.memory_allocated(), measure.pinned()
    run = setup.trained(**SIZES)
    measure.settled()
    places = memory_report(run.engine).places
    on = {place: sum(row[place] for row in places.values()) for place in ("device", "pinned")}
    assert on["device"] == pytest.approx(torch.cuda.memory_allocated() - device, abs=2 * measure.MIB)
    assert on["pinned"] <= measure.pinned() - pinned <= 2 * on["pinned"]
    assert places["gradients"]["pinned"] and not places["optimizer_state"]["device"]
