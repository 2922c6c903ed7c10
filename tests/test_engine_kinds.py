"""Pipeline, expert and tensor parallelism, and the other kinds of engine. After each, a plain engine starts."""

import copy
import gc
import io
import os
import weakref

import deepspeed
import psutil
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

import deepspeed_clean

from support import measure, state
from support.features import need_module
from support.leaks import LARGE, left_beyond, warm_up
from support.setups import one_and_two_ranks, over, two_ranks
from support.training import Setup, assert_weights, device, masters, step, weights

WIDTH = 512
PIPELINES = [
    Setup(*each, extra={"gradient_accumulation_steps": 2}) for each in ((0, "fp32"), (1, "bf16"), (0, "bf16"))
]


def assert_a_plain_engine_starts():
    for stage in (2, 3):
        run = Setup(stage).trained()
        assert run.engine.dp_world_size == dist.get_world_size()
        assert getattr(run.model.gain, "ds_zero_param_process_group", None) is None
        deepspeed_clean.release(run.engine)


def assert_released(train, *, note=None, **options):
    """`train()` returns an engine and whatever else its user holds. Returns the model and its weights."""
    deepspeed_clean.patch()
    warm_up(Setup(2))
    train()[0].destroy(full=True, **options)
    start = measure.settled()
    handles = train()
    model = handles[0].module
    trained = weights(model)

    report = handles[0].destroy(full=True, **options)

    assert left_beyond(start, trained.values(), trained.values()) <= 2
    assert_weights(model, trained)
    assert (note in str(report)) if note else (report.notes == ())
    assert_a_plain_engine_starts()
    return model, trained


def inputs(dtype=torch.bfloat16):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).to(device(), dtype)


def train_pipeline(setup, model=None):
    tied = TiedLayerSpec("tied", nn.Linear, WIDTH, WIDTH)
    layers = [tied, *(LayerSpec(nn.Linear, WIDTH, WIDTH) for _ in range(6)), tied]
    model = model or PipelineModule(layers, num_stages=dist.get_world_size(), loss_fn=nn.MSELoss())
    engine, *handles = deepspeed.initialize(model=model, config=setup.config())
    return engine, handles, engine.train_batch(iter([(inputs(setup.dtype), inputs(setup.dtype))] * 2))


@one_and_two_ranks
@over(*PIPELINES)
def test_pipeline(ranks, setup):
    if ranks > 1 and device().type != "cpu" and dist.get_backend() == "gloo":
        pytest.skip("gloo cannot send from a GPU")
    note = "pipeline parallelism" if ranks > 1 else None
    model, trained = assert_released(lambda: train_pipeline(setup), note=note)
    assert_weights(copy.deepcopy(model), trained)
    resources = measure.resources()

    engine, _, loss = train_pipeline(setup, model)
    assert loss.isfinite()
    assert measure.resources()["groups"] > resources["groups"]
    if ranks > 1:
        with pytest.raises(deepspeed_clean.OptionError, match="would lose what pipeline"):
            engine.destroy(full=True, weights="rank0")
    engine.destroy(full=True, master=True)

    assert measure.resources() == resources


class Mixture(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.experts = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=4, ep_size=ep_size, use_rts=False)

    def forward(self, x):
        output, balance, _ = self.experts(self.first(x))
        return output.float().square().mean() + balance


def train_module(model, config, x):
    engine, *handles = deepspeed.initialize(model=model, config=config)
    for _ in range(2):
        loss = engine(x).float().mean()
        engine.backward(loss)
        step(engine)
    return engine, handles, loss


@pytest.mark.parametrize(("ranks", "ep_size"), [(1, 1), (2, 1), (2, 2)])
def test_mixture_of_experts(ranks, ep_size):
    def train(model=None):
        model = model or Mixture(ep_size)
        groups = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
        engine, *handles = deepspeed.initialize(model=model, model_parameters=groups, config=Setup(2).config())
        loss = engine(inputs())
        engine.backward(loss)
        step(engine)
        return engine, handles, loss

    model, trained = assert_released(train, note="expert parallelism" if ep_size > 1 else None)

    assert all(
        vars(param).keys() == {"allreduce", "group_name"} for param in model.experts.deepspeed_moe.experts.parameters()
    )
    if ep_size == 1:
        assert_weights(copy.deepcopy(model), trained)
    assert model(inputs()).isfinite()
    engine, *_ = train(model)
    expected = masters(model)
    engine.destroy(full=True, master=True)
    assert_weights(model, expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down_proj(self.up_proj(x).relu())


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@two_ranks
def test_autotp(ranks):
    need_module("deepspeed.module_inject.autotp_config")
    layer_specs = [
        {"patterns": [r".*up_proj\.weight$"], "partition_type": "column"},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ]
    parallel = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": layer_specs}}
    config = Setup(1, extra={"tensor_parallel": parallel}).config()

    model, _ = assert_released(lambda: train_module(Blocks(), config, inputs()), note="tensor parallelism")

    assert model.layers[0].up_proj.weight.shape == (2 * WIDTH, WIDTH)
    assert model(inputs()).isfinite().all()


def assert_plain_after(setup, *, prepare=lambda run: None, steps=2):
    """The common test for an engine that leaves a whole, plain model."""
    snapshots = []

    def train():
        model = setup.model(**LARGE)
        snapshots[:] = [state.of_model(model)]
        run = setup.start(model)
        prepare(run)
        run.train(steps)
        return run.engine, run

    model, _ = assert_released(train)
    state.assert_same(snapshots[0], state.of_model(model))
    torch.save(model, io.BytesIO())


@two_ranks
def test_hpz(ranks):
    warm_up(Setup(3))
    groups = measure.resources()["groups"]
    assert_plain_after(Setup(3, zero={"zero_hpz_partition_size": 2}))
    assert measure.resources()["groups"] == groups


@over(*(Setup(stage, extra={"hybrid_engine": {"enabled": True}}) for stage in (2, 3)))
def test_hybrid(ranks, setup):
    assert_plain_after(setup)


@over(*(Setup(stage, extra={"flops_profiler": {"enabled": True, "profile_step": 1}}) for stage in (0, 3)))
def test_flops_profiler(ranks, setup):
    assert_plain_after(setup)


def test_a_failure_in_the_profiled_step(ranks):
    setup = Setup(2, extra={"flops_profiler": {"enabled": True, "profile_step": 1}})
    model = setup.model()
    before, linear = state.of_model(model), nn.functional.linear
    run = setup.trained(model, steps=1)
    with pytest.raises(TypeError):
        run.engine()

    deepspeed_clean.release(run.engine)

    state.assert_same(before, state.of_model(model))
    assert nn.functional.linear is linear


@over(Setup(0), Setup(2))
def test_compiled(ranks, setup):
    assert_plain_after(setup, prepare=lambda run: run.engine.compile(backend="eager"))


@over(Setup(2))
def test_a_model_that_the_user_compiled(ranks, setup):
    model = setup.model()
    before = state.of_model(model)
    run = setup.trained(torch.compile(model, backend="eager"))
    trained = weights(model)

    deepspeed_clean.release(model)

    assert "destroyed" in repr(run.engine)
    assert_weights(model, trained)
    assert all(
        name in ("_forward_hooks", "_forward_pre_hooks") or "dynamo" in name or "compile" in name
        for _, name in state.changes(before, state.of_model(model))
    )


def test_inference(ranks):
    def train():
        engine = deepspeed.init_inference(Blocks(), dtype=torch.bfloat16)
        return engine, engine(inputs())

    model, _ = assert_released(train)
    assert model(inputs()).isfinite().all()
    engine, _ = train()
    engine.destroy(full=True, weights="cpu")
    with pytest.raises(deepspeed_clean.DestroyedError):
        engine(inputs())


@pytest.mark.parametrize("master", [False, True])
@over(Setup(2), pytest.param(Setup(3, optimizer="native"), marks=pytest.mark.gpu))
def test_parked_states(ranks, setup, master):
    start = warm_up(setup)
    model = setup.model(**LARGE).requires_grad_(True)
    run = setup.trained(model)
    if not hasattr(run.optimizer, "offload_states"):
        pytest.skip("this release of DeepSpeed cannot park them")
    expected = (masters if master else weights)(model)
    run.engine.offload_states(non_blocking=True)

    deepspeed_clean.release(run.engine, master=master)

    assert left_beyond(start, expected.values(), expected.values()) <= 2
    assert_weights(model, expected)


@pytest.mark.parametrize("mode", ["cpu", "sharded"])
@pytest.mark.parametrize("master", [False, True])
def test_deepspeeds_own_pinned_allocator(ranks, mode, master):
    need_module("deepspeed.utils.pin_memory")
    os.environ["DS_PIN_MEMORY_BACKEND"] = "native"
    run = Setup(3, offload="both").trained(**LARGE)
    expected = (masters if master else weights)(run.model)
    pins = deepspeed.utils.pin_memory.get_native_pinned_memory()
    assert pins._ranges

    deepspeed_clean.release(run.engine, weights=mode, master=master)

    assert not pins._ranges
    deepspeed_clean.release(run.model)
    assert_weights(run.model, expected)


def zenflow(stage, overlap):
    options = {"topk_ratio": 0.2, "select_strategy": "step", "select_interval": 2, "update_interval": 2}
    zero = {"zenflow": {**options, "overlap_step": overlap, "full_warm_up_rounds": 0}, "reduce_bucket_size": 10**7}
    return Setup(stage, offload="optimizer", optimizer="native", zero=zero)


@pytest.mark.parametrize("patched", [False, True])
@over(zenflow(2, False), zenflow(2, True), zenflow(3, False))
def test_zenflow(ranks, setup, patched):
    if patched:
        deepspeed_clean.patch()
    cores, threads, model = os.sched_getaffinity(0), os.environ["OMP_NUM_THREADS"], Blocks()
    before = state.of_model(model)
    engine, *_ = deepspeed.initialize(model=model, config=setup.config())
    for _ in range(4):
        engine.backward(engine(inputs()).float().square().mean())
        step(engine)
    worker = getattr(engine.optimizer, "process", None)
    assert (worker is not None) == setup.zero["zenflow"]["overlap_step"]
    with torch.no_grad():
        output = engine(inputs())
    optimizer = weakref.ref(engine.optimizer.optimizer.param_groups[0]["params"][0]) if setup.stage == 2 else None

    deepspeed_clean.release(engine, weights="device")

    assert torch.allclose(model(inputs()), output, atol=0.05, rtol=0.05)
    assert all(param.is_contiguous() for param in model.parameters())
    state.assert_same(before, state.of_model(model))
    assert optimizer is None or optimizer() is None
    assert worker is None or not psutil.pid_exists(worker.pid)
    assert os.sched_getaffinity(0) == cores or not patched
    assert os.environ["OMP_NUM_THREADS"] == threads or not patched
    assert_a_plain_engine_starts()


def test_zenflows_transposed_shards_reach_no_other_engine(ranks):
    deepspeed_clean.patch()
    model = Blocks().bfloat16()
    original = weights(model)
    engine, *_ = deepspeed.initialize(model=model, config=zenflow(3, False).config())

    engine.destroy(full=True, weights="sharded")

    with pytest.raises(deepspeed_clean.NoWeightsError, match="ZenFlow"):
        Setup(3).start(model)
    deepspeed_clean.release(model)
    assert_weights(model, original)


@pytest.mark.gpu
def test_superoffload(ranks):
    need_module("deepspeed.runtime.superoffload")
    deepspeed_clean.patch()
    offload = {"device": "cpu", "pin_memory": True, "super_offload": True, "cpuadam_cores_perc": 0.5}
    setup = Setup(3, optimizer="native", zero={"offload_optimizer": offload})
    cores, model = os.sched_getaffinity(0), Blocks()
    before = state.of_model(model)
    engine, *_ = train_module(model, setup.config(), inputs())
    worker, trained = engine.optimizer.superoffload_cpu_optimizer.cpuadam_process.pid, weights(model)
    assert os.sched_getaffinity(0) < cores

    report = engine.destroy(full=True)

    assert report.survivors == ()
    assert not psutil.pid_exists(worker)
    assert os.sched_getaffinity(0) == cores
    assert_weights(model, trained)
    state.assert_same(before, state.of_model(model))
    assert_a_plain_engine_starts()


def test_monitor_writers_are_closed(ranks, tmp_path):
    setup = Setup(2, extra={"tensorboard": {"enabled": True, "output_path": str(tmp_path)}})
    warm_up(setup)
    resources = measure.resources()
    run = setup.trained()
    assert measure.resources()["threads"] > resources["threads"]
    monitor = run.engine.monitor

    deepspeed_clean.release(run.engine)

    assert measure.resources() == resources, monitor


@one_and_two_ranks
def test_a_pending_checkpoint_is_finished(ranks, tmp_path):
    need_module("deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine")
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0", LOCAL_SIZE=str(ranks))  # As DeepSpeed's launcher sets them.
    writer = {"type": "python", "decoupled": True, "data_parallel": "replica"}
    run = Setup(2, extra={"checkpoint": {"writer": writer}}).trained()
    trained, writer_process = weights(run.model), run.engine.checkpoint_engine.ckpt_process.pid
    with torch.no_grad():  # Or DeepSpeed cannot send the state to its writer.
        run.engine.save_checkpoint(tmp_path, tag="last")
    assert not (tmp_path / "latest").exists()

    deepspeed_clean.release(run.engine, weights="discard")

    assert not psutil.pid_exists(writer_process)
    loaded = Setup(2).start()
    loaded.engine.load_checkpoint(tmp_path)
    assert_weights(loaded.model, trained)


def test_the_collector_is_switched_on_again(ranks):
    need_module("deepspeed.runtime.python_gc")
    run = Setup(2, extra={"disable_python_gc": True}).trained()
    assert not gc.isenabled()
    deepspeed_clean.release(run.engine)
    assert gc.isenabled()


@pytest.mark.gpu
def test_reflow(ranks):
    setup = Setup(3, offload="optimizer", optimizer="native", zero={"reflow": {}})
    cores, model = os.sched_getaffinity(0), Blocks()
    before = state.of_model(model)
    twin = train_module(Blocks(), setup.config(), inputs())[0]
    with torch.no_grad():
        twin(inputs())  # It waits for the updates that are under way.
    expected = weights(twin.module)
    deepspeed_clean.release(twin)
    engine, *_ = train_module(model, setup.config(), inputs())

    report = deepspeed_clean.release(engine)

    assert report.survivors == ()
    assert_weights(model, expected)
    assert os.sched_getaffinity(0) == cores
    state.assert_same(before, state.of_model(model))


def test_a_dropped_pipeline_engine_is_collected(ranks):
    deepspeed_clean.patch()
    optimizer = weakref.ref(train_pipeline(PIPELINES[1])[0].optimizer)
    gc.collect()
    assert optimizer() is None
