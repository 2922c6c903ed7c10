"""After `load_weights` an engine trains on from the new weights, and a source that does not fit changes nothing."""

import contextlib
import gc
import json
import os
import shutil

import deepspeed
import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_clean
from deepspeed_clean import OptionError, RankError, iter_weights, load_weights
from deepspeed_clean.weights import files

from rig import faults, measure, training
from rig.features import need_module
from rig.leaks import LARGE
from rig.moving import assert_equal, in_small_pieces, other_weights, state, streamed
from rig.ranks import HAS_GPU, from_all
from rig.setups import over, two_ranks
from rig.training import Setup

READS_PICKLES = torch.__version__ >= "2.6"
DYNAMIC = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}}


def without_scheduler(setup, optimizer=None):
    """`optimizer` is a class of PyTorch's."""

    def start(weights=None, **sizes):
        model, config = setup.model(**sizes), setup.config()
        config.pop("scheduler", None)
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(weights or {}, strict=False)
        client = optimizer and optimizer([p for p in model.parameters() if p.requires_grad], lr=0.01)
        config |= {"zero_allow_untested_optimizer": True}
        engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=client)
        return training.Run(setup, model, engine, engine.optimizer, None, client)

    return start


def assert_as_new(start, weights, **sizes):
    expected = start(weights, **sizes).train(4)
    run = start(**sizes)
    run.train(3)
    with torch.no_grad():
        run.engine(training.batch())  # It leaves gathered copies, prefetches and hpZ's shards.
    load_weights(run.engine, weights, reset_optimizer=True)
    run.steps = 0
    assert run.train(4) == expected
    return run


@pytest.mark.parametrize(
    ("ranks", "setup"),
    [
        (1, Setup(0, "fp32")),
        (2, Setup(0)),
        (1, Setup(0, "fp16", extra=DYNAMIC)),
        (2, Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}})),
        (3, Setup(1, "fp32")),
        (2, Setup(2, "fp16", zero={"round_robin_gradients": True}, extra=DYNAMIC)),
        (2, Setup(2, offload="optimizer", optimizer="native")),
        (1, Setup(3, "fp32")),
        (1, Setup(3, "fp16", offload="both", optimizer="native", extra=DYNAMIC)),
        (2, Setup(3, zero_init=True, zero={"zero_hpz_partition_size": 2})),
        (2, Setup(3, optimizer="none")),
        (3, Setup(3, zero={"sub_group_size": 2000})),
    ],
    ids=str,
)
@pytest.mark.sample(3, "zero0-fp16", "none")
def test_with_a_reset_the_losses_are_those_of_a_new_engine(ranks, setup):
    if "zero_hpz_partition_size" in setup.zero:
        deepspeed_clean.patch()  # For a second such model.
    run = assert_as_new(without_scheduler(setup), other_weights(torch.float32))
    if setup.stage and setup.optimizer != "none":
        assert deepspeed.utils.safe_get_full_optimizer_state(run.model.embed.weight, "exp_avg").any()


@over(*(Setup(stage, "fp32", extra={"torch_autocast": {"enabled": True, "dtype": "float16"}}) for stage in (0, 2)))
def test_a_reset_reaches_the_gradient_scaler_of_autocast(ranks, setup):
    need_module("deepspeed.runtime.torch_autocast")
    run = setup.start()
    scaler = run.engine.optimizer.torch_autocast_gradscaler if setup.stage else run.engine.torch_autocast_z0_gradscaler
    new = scaler.state_dict()
    run.train(3)
    assert scaler.state_dict() != new
    load_weights(run.engine, other_weights(torch.float32), reset_optimizer=True)
    assert scaler.state_dict() == new and run.train(1)


@over(Setup(2, optimizer="client"), Setup(3, optimizer="client"))
def test_optimizers_whose_state_does_not_start_at_zero(ranks, setup):
    for kind in (torch.optim.NAdam, lambda params, lr: torch.optim.Adagrad(params, lr, initial_accumulator_value=0.1)):
        assert_as_new(without_scheduler(setup, kind), other_weights())


@two_ranks
@over(Setup(2), Setup(3, offload="both"))
def test_without_a_reset_the_optimizer_goes_on_and_the_masters_keep_their_precision(ranks, setup):
    in_small_pieces()
    undisturbed, run = setup.start().train(4), setup.trained()
    precise, other = streamed(run.engine, master=True), other_weights(torch.float32)
    load_weights(run.model, other)
    assert_equal(state(run.model), {name: tensor.bfloat16() for name, tensor in other.items()})
    assert_equal(training.masters(run.model)["embed.weight"], other["embed.weight"])
    load_weights(run.model, precise)
    load_weights(run.model, iter_weights(run.model, master=True))
    assert run.train(2) == undisturbed[2:]


def test_a_reset_in_the_middle_of_a_step_is_refused(ranks):
    run = Setup(2, extra={"gradient_accumulation_steps": 2}).trained(steps=3)
    with pytest.raises(OptionError, match="Finish the step"):
        load_weights(run.engine, other_weights(), reset_optimizer=True)


@pytest.mark.skipif(HAS_GPU, reason="NCCL refuses to broadcast such a weight")
def test_a_weight_that_is_not_contiguous_reaches_its_master(ranks):
    model = nn.ParameterList([torch.ones(3, 4, 2).transpose(0, 1)])
    engine = Setup(0).start(model).engine
    weights, stride = {"0": torch.randn(4, 3, 2)}, model[0].stride()
    load_weights(engine, weights)
    assert_equal(streamed(engine, master=True), weights)
    assert model[0].stride() == stride


def one_buffer(weights):
    buffer = torch.empty(10**4, dtype=torch.bfloat16)
    for name, tensor in weights.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@two_ranks
def test_sources_as_people_have_them(ranks, tmp_path):
    run, weights = Setup(3).trained(), other_weights()
    folder = tmp_path / f"it's [rank] {dist.get_rank()}"
    (folder / "shards").mkdir(parents=True)
    tied = weights | {"head.weight": weights["embed.weight"]}
    only_head = {name: tensor for name, tensor in tied.items() if name != "embed.weight"}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    safetensors.torch.save_file(weights, folder / "misnamed.bin")
    torch.save({"epoch": 3, "state_dict": tied}, folder / "last.ckpt")
    torch.save(tied, folder / "old.pt", _use_new_zipfile_serialization=False)
    files = {name: f"part{number % 2}.bin" for number, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in weights if files[name] == file}, folder / "shards" / file)
    (folder / "shards/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    accepted = [
        tied,
        only_head,
        {f"module._orig_mod.{name}": tensor.double() for name, tensor in weights.items()},
        {name: nn.Parameter(tensor.t().contiguous().t()) for name, tensor in weights.items()},
        weights | {"order": torch.arange(3)},
        one_buffer(weights),
        folder,
        str(folder / "misnamed.bin"),
        *(folder / name for name in ("last.ckpt", "old.pt", "shards") if READS_PICKLES),
    ]
    for source in accepted:
        load_weights(run.engine, other_weights(seed=8))
        assert load_weights(run.engine, source) == ([], [])
        assert_equal(state(run.model), weights)

    partial = {"gain": torch.tensor(2.0), "extra": torch.ones(1)}
    missing, unexpected = load_weights(run.engine, partial, strict=False)
    assert (set(missing), unexpected) == (weights.keys() - {"gain"}, ["extra"])
    assert_equal(state(run.model), weights | {"gain": torch.tensor(2.0).bfloat16()})


@pytest.mark.parametrize(("ranks", "setup"), [(1, Setup(2)), (3, Setup(3, zero={"sub_group_size": 2000}))], ids=str)
def test_deepspeeds_own_checkpoint_is_read_without_running_its_objects(ranks, tmp_path, setup):
    if not READS_PICKLES:
        pytest.skip("needs PyTorch 2.6")
    run, other = setup.trained(), Setup(1).start(setup.model(seed=5))
    run.engine.save_checkpoint(tmp_path, client_state={"note": RunsCode(tmp_path / "ran")})
    load_weights(other.engine, tmp_path)
    assert_equal(state(other.model), state(run.model))
    assert not (tmp_path / "ran").exists()


@two_ranks
def test_a_source_that_itself_gathers_and_runs_the_model(ranks):
    run = Setup(3).trained()
    expected = {name: 2 * tensor for name, tensor in training.weights(run.model).items()}

    def doubled():
        for name, param in run.model.named_parameters():
            with deepspeed.zero.GatheredParameters([param]):
                yield name, 2 * param.data
        for param in run.model.layers.parameters():
            param.all_gather()

    load_weights(run.engine, doubled(), strict=False)
    assert_equal(training.weights(run.model), expected)


@two_ranks
def test_a_rank_reads_only_its_part_of_a_file(ranks, tmp_path):
    engine = Setup(3, optimizer="none").start(nn.Linear(4096, 4096, bias=False)).engine
    deepspeed_clean.save_weights(engine, tmp_path)
    mapped = []

    def read(path, original=files.read):
        for pair in original(path):
            yield pair
            mapped.extend(each.rss for each in psutil.Process().memory_maps() if str(tmp_path) in each.path)

    files.read = read
    load_weights(engine, tmp_path)
    assert 16 * 2**20 <= sum(mapped) < 22 * 2**20  # Of 32 MiB.


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


@two_ranks
def test_a_source_that_does_not_fit_is_named_and_changes_nothing_on_any_rank(ranks, tmp_path):
    setup = Setup(3, "fp16")
    undisturbed, run, good = setup.start().train(3), setup.trained(), other_weights(torch.float32)
    folder = tmp_path / str(dist.get_rank())
    run.engine.save_checkpoint(tmp_path / "checkpoint")
    (tmp_path / "checkpoint/global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink(missing_ok=True)
    from_all()
    folder.mkdir()
    safetensors.torch.save_file(good, folder / "cut.safetensors")
    torch.save(good, folder / "cut.pt")
    for name in ("cut.safetensors", "cut.pt"):
        os.truncate(folder / name, (folder / name).stat().st_size - 100)
    torch.save(good | {"gain": RunsCode(str(folder / "ran"))}, folder / "code.pt")
    (folder / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "a.index.json").write_text(json.dumps({"weight_map": {"gain": "gone.safetensors"}}))
    (folder / "empty.pt").touch()
    cases = [
        (good | {"norm.bias": torch.ones(3)}, r"'norm.bias'.* shape \(3,\)"),
        ({name: tensor for name, tensor in good.items() if name != "norm.bias"}, "source lacks 'norm.bias'"),
        (good | {"more": torch.ones(1)}, "model lacks 'more'"),
        (good | {"head.weight": good["embed.weight"] + 1}, "'embed.weight' and 'head.weight'"),
        (good | {"norm.bias": torch.ones(65, dtype=torch.int8)}, "'norm.bias'.* torch.int8"),
        (good | {"norm.bias": torch.full((65,), 1e6)}, "'norm.bias'.* too large"),
        (good | {"norm.bias": [1.0]}, "'norm.bias'.* list"),
        (good | {"norm.bias": torch.ones(65, device="meta")}, "'norm.bias'.* no values"),
        (run.model.state_dict(), "ZeRO-3 placeholder"),
        (None, "source must"),
        (folder / "cut.safetensors", "cut.safetensors"),
        (folder / "cut.pt", "cut.pt"),
        (folder / "code.pt", "code.pt"),
        (folder / "empty.pt", "empty.pt"),
        (folder / "pointer.bin", "LFS"),
        (folder / "a.index.json", "gone.safetensors"),
        (folder / "absent", "absent"),
        (folder, "has none of"),
        (tmp_path / "checkpoint", "rank_1_mp_rank_00_optim_states.pt" if READS_PICKLES else "PyTorch 2.6"),
    ]
    for number, (bad, cause) in enumerate(cases):
        is_mine = dist.get_rank() == number % 2
        with faults.within(0), pytest.raises(OptionError if is_mine else RankError, match=cause):
            load_weights(run.engine, bad if is_mine else good, reset_optimizer=True, timeout=100)
    with pytest.raises(RankError, match="different weights"):
        load_weights(run.engine, other_weights(seed=dist.get_rank()))
    with pytest.raises(OptionError, match="model lacks 'more'"):
        load_weights(run.engine, {"more": torch.ones(1)}, strict=False)
    assert not (folder / "ran").exists()
    assert run.train(1) == undisturbed[2:]


@two_ranks
def test_wherever_a_rank_is_interrupted_all_have_the_old_weights_or_all_the_new(ranks):
    run = Setup(3).trained(depth=1)
    choices, outcomes = [other_weights(seed=seed, depth=1) for seed in (1, 2)], set()
    with faults.at_event(0, None) as places:
        load_weights(run.engine, choices[0])
    count = min(from_all(len(places)))
    for number in [*range(count // 3, count - 200, count // 8), *range(count - 200, count, 9)]:
        load_weights(run.engine, choices[0])
        fault = faults.at_event(number * (dist.get_rank() == 1), faults.raising(KeyboardInterrupt))
        with contextlib.suppress(KeyboardInterrupt, RankError), fault:
            load_weights(run.engine, choices[1], timeout=3)
        from_all()
        found = state(run.model)
        is_new = found["gain"].equal(choices[1]["gain"]) and found["embed.weight"].equal(choices[1]["embed.weight"])
        assert_equal(found, choices[is_new])
        assert_equal(training.masters(run.model)["embed.weight"], choices[is_new]["embed.weight"].float())
        outcomes.add(is_new)
    assert outcomes == {False, True}


@over(Setup(2), Setup(3))
def test_what_it_has_staged_is_free_without_a_collection(ranks, setup):
    run = setup.trained(**LARGE)
    weights, in_use = streamed(run.engine), torch.cuda.memory_allocated if HAS_GPU else measure.heap
    deepspeed_clean.load_weights(run.engine, weights)
    gc.collect()
    gc.disable()
    before = in_use()
    deepspeed_clean.load_weights(run.engine, weights)
    assert in_use() - before < measure.MIB
