"""Every call means the same by the same argument, and counts the same tensors."""

import gc

import pytest
import torch
from torch import nn

import deepspeed_clean
from deepspeed_clean import OptionError, load_weights, memory_report, release, sleep, snapshot, wake, watch

from rig import measure
from rig.moving import streamed
from rig.setups import over, two_ranks, zero2_and_zero3
from rig.sleeping import join_with_new_addresses
from rig.training import Setup, device, weights

WRAPPERS = {"plain": lambda model: model, "compiled": lambda model: torch.compile(model, backend="eager")}


@pytest.fixture(autouse=True)
def joining():
    return join_with_new_addresses


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_every_call_finds_the_engine_of_a_model_or_of_its_wrapper(ranks, tmp_path, wrap, is_frozen):
    model = Setup(2).model()
    run = Setup(2).start(WRAPPERS[wrap](model))
    if is_frozen:
        gc.freeze()
    held = memory_report(run.engine).roles
    assert held["master_weights"]

    for thing in (model, run.model, [model], [run.engine, run.engine]):
        assert memory_report(thing).roles == held
        assert sleep(thing, folder=tmp_path).moved["master_weights"] == held["master_weights"]
        wake(thing)
        assert snapshot(thing).nbytes > held["master_weights"]
        watch(thing).stop()
    assert release(model).stage == 2


@zero2_and_zero3
def test_a_layer_means_its_own_weights_and_never_its_engine(ranks, tmp_path, stage):
    run, alone = Setup(stage).trained(), Setup(stage).start().train(3)
    layer = run.model.layers[1]
    own = streamed(layer)

    for call in (release, wake, snapshot, watch, lambda it: sleep(it, folder=tmp_path)):
        with pytest.raises(OptionError, match="only a part of a running engine's model"):
            call(layer)
    with pytest.raises(OptionError, match="only a part"):
        load_weights(layer, own, reset_optimizer=True)
    assert list(own) == ["weight", "bias"] and memory_report(layer).roles["optimizer_state"] == 0
    assert run.train(1) == alone[2:]

    load_weights(layer, {name: torch.full_like(each, 3) for name, each in own.items()})
    run.train(1)
    assert (weights(layer)["weight"] - 3).abs().max() < 0.1


def test_a_model_that_only_shares_a_layer_leaves_the_other_engine_awake(ranks, tmp_path):
    run = Setup(2).trained()
    other = nn.Sequential(run.model.frozen, head := nn.Linear(65, 65).to(device()))

    assert sleep(other, folder=tmp_path).moved_bytes == measure.size_of(head.parameters())
    assert run.train(1) == Setup(2).start().train(3)[2:]


def test_an_engine_that_has_ended_never_stands_for_its_successor(ranks, tmp_path):
    first = Setup(2).trained()
    release(first.engine)
    second = Setup(2).trained(first.model)

    assert sleep(first.engine, folder=tmp_path).moved_bytes == 0 == memory_report(first.engine).engines
    with pytest.raises(deepspeed_clean.DestroyedError):
        snapshot(first.engine)
    assert second.train(1)


def test_the_scales_of_quantized_layers_count_in_every_call(ranks, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(bitsandbytes.nn.Linear4bit(512, 512, False, compress_statistics=False).to(device()))
    state = model[0].weight.quant_state
    size = measure.size_of([model[0].weight, state.absmax, state.code])

    assert memory_report(model).total == sleep(model, folder=tmp_path).moved_bytes == size
    assert release(model).weights_bytes == size


@two_ranks
@over(Setup(3, zero={"zero_hpz_partition_size": 2}, zero_init=True))
def test_a_teardown_counts_and_names_hpzs_shards(ranks, setup):
    run = setup.start(width=256)
    kept = run.model.layers[0].weight.ds_secondary_tensor
    held = memory_report(run.engine).total

    report = release(run.engine, weights="discard")

    assert [(each.role, each.nbytes) for each in report.survivors] == [("gathered_parameters", kept.nbytes)]
    assert report.freed_bytes == pytest.approx(held - kept.nbytes, rel=0.01)


@two_ranks
def test_a_refusal_on_one_rank_reaches_the_other_in_the_opening_round(ranks, tmp_path):
    run, is_asleep = Setup(2).trained(), torch.distributed.get_rank() == 1
    if is_asleep:
        sleep(run.engine, folder=tmp_path)
    with pytest.raises(OptionError if is_asleep else deepspeed_clean.RankError, match="is asleep"):
        snapshot(run.engine)
    wake(run.engine)
    snapshot(run.engine).restore()
