"""Weights out of and into engines whose state is on disk, quantized, or split among ranks."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.ops.op_builder import AsyncIOBuilder
from packaging.version import Version

import deepspeed_clean
from deepspeed_clean import OptionError, iter_weights, load_weights, save_weights

from rig import parallel, training
from rig.features import need_module
from rig.kinds import Blocks, inputs
from rig.moving import assert_equal, in_files, in_small_pieces, other_weights, state, streamed
from rig.ranks import HAS_GPU
from rig.setups import two_ranks
from rig.training import Setup, device
from tests.teardown import test_nvme, test_quantized
from tests.teardown.test_parallelism import autoep, train_mixtral
from tests.weights.test_loading import assert_as_new, without_scheduler


@two_ranks
def test_parameters_and_optimizer_on_nvme(ranks, tmp_path):
    if not AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio and its headers")
    if Version(deepspeed.__version__) < Version("0.20"):
        pytest.skip("older releases lose gradients on NVMe here, or cannot pin their swap buffers on a CPU")

    def start(weights=None, **sizes):
        folder = tmp_path / f"{dist.get_rank()}-{bool(weights)}"
        return without_scheduler(test_nvme.on_nvme(folder))(weights, **sizes)

    run = assert_as_new(start, other_weights(**test_nvme.ON_DISK), **test_nvme.ON_DISK)
    assert run.model.layers[0].weight.ds_tensor.final_location == "nvme"
    assert_equal(streamed(run.engine), state(run.model))
    assert_equal(streamed(run.engine, master=True), state(run.model, training.masters))


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (2, 3)])
@pytest.mark.parametrize("kind", ["4-bit in bf16", "8-bit"])
def test_a_quantized_layer_goes_out_and_in_with_its_scales(ranks, tmp_path, kind, stage):
    def start(seed):
        model = test_quantized.Adapted(kind)
        torch.manual_seed(seed)
        model.base = test_quantized.LAYERS[kind]().requires_grad_(False)
        own = {name: tensor.clone() for name, tensor in model.state_dict().items() if name.startswith("base.")}
        engine = Setup(stage).start(model).engine
        return engine, own, engine(test_quantized.inputs()).detach()

    (first, own, output), (second, _, other_output) = start(1), start(2)
    found = streamed(first, dtype=torch.float32, master=True)
    assert found["up.weight"].dtype == torch.float32
    assert all(
        found[name].flatten().view(torch.uint8).equal(t.cpu().flatten().view(torch.uint8)) for name, t in own.items()
    )
    with pytest.raises(OptionError, match="quantized in the same way"):
        load_weights(second, {"base.weight": torch.ones(128, 128)}, strict=False)
    with pytest.raises(OptionError, match="quantized layer 'base'"):
        load_weights(second, {"base.weight": found["base.weight"]}, strict=False)
    for name in (name for name in found if "quant_state" in name):
        text = bytes(found[name].tolist())
        for damaged in (bytes(len(text)), b"\xff" * len(text), text.replace(b"blocksize", b"blockzise")):
            with pytest.raises(OptionError, match="quant_state is damaged"):
                load_weights(second, found | {name: torch.tensor(list(damaged), dtype=torch.uint8)})
    assert second(test_quantized.inputs()).equal(other_output) and not other_output.equal(output)
    save_weights(first, tmp_path)
    load_weights(second, tmp_path)
    assert second(test_quantized.inputs()).equal(output)


def assert_goes_out_and_in(engine, train, folder):
    """Returns the whole weights, which every rank has alike and which the engine has been given again."""
    weights, precise = streamed(engine), streamed(engine, master=True)
    assert_equal({name: tensor.to(weights[name].dtype) for name, tensor in precise.items()}, weights)
    assert iter_weights(engine).shapes == [tensor.shape for tensor in weights.values()]
    save_weights(engine, folder)
    assert_equal(in_files(folder), weights)
    loss = train()
    assert not all(tensor.equal(weights[name]) for name, tensor in streamed(engine).items())
    load_weights(engine, folder)
    assert train() == loss
    load_weights(engine, precise)
    assert_equal(streamed(engine, master=True), precise)
    return weights


needs_recorded_splits = pytest.mark.skipif(
    Version(deepspeed.__version__) < Version("0.19"), reason="it does not record AutoTP's splits"
)


@needs_recorded_splits
@two_ranks
def test_autotp(ranks, tmp_path):
    in_small_pieces(bucket=2**20)
    engine, _, _, train = parallel.train_autotp()
    weights = assert_goes_out_and_in(engine, train, tmp_path)
    whole = Blocks().to(device(), torch.bfloat16)
    whole.load_state_dict(weights)
    torch.testing.assert_close(whole(inputs()), engine(inputs()), atol=0.1, rtol=0.05)
    del engine.module.layers[0].up_proj.weight.ds_autotp_universal_checkpoint_meta
    with pytest.raises(OptionError, match="does not record"):
        iter_weights(engine)


@two_ranks
def test_a_pipeline(ranks, tmp_path):
    in_small_pieces(bucket=2**20)
    engine, _, _, train = parallel.train_pipeline(parallel.PIPELINES[1 if torch.__version__ >= "2.6" else 0])
    weights = assert_goes_out_and_in(engine, train, tmp_path)
    layers = ["tied_modules.tied", *map(str, range(1, 7))]
    assert set(weights) == {"7.bias", *(f"{layer}.{name}" for layer in layers for name in ("weight", "bias"))}
    own = dict(engine.module.state_dict())
    if dist.get_rank() == 1:  # Only the weight is tied.
        own["7.bias"] = own.pop("tied_modules.tied.bias")
    assert_equal({name: weights[name] for name in own}, own)
    model = engine.module
    deepspeed_clean.release(engine)
    with pytest.raises(OptionError, match="pipeline parallelism"):
        iter_weights(model)


@two_ranks
def test_experts(ranks, tmp_path):
    in_small_pieces(bucket=2**20)
    engine, _, _, train = parallel.train_mixture(2)
    weights = assert_goes_out_and_in(engine, train, tmp_path)
    assert list(weights) == list(parallel.Mixture(1).state_dict())
    for number, expert in enumerate(engine.module.experts.deepspeed_moe.experts.deepspeed_experts):
        name = f"experts.deepspeed_moe.experts.deepspeed_experts.{2 * dist.get_rank() + number}.weight"
        assert_equal(weights[name], expert.weight.data)


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_autoep(ranks, tmp_path, stage):
    engine = train_mixtral(autoep(stage, 2))[0]
    own, weights = training.weights(engine.module), streamed(engine)
    stacked = [name for name in own if own[name].shape != weights[name].shape]
    assert len(stacked) == 3
    assert_equal({name: t.chunk(2)[dist.get_rank()] if name in stacked else t for name, t in weights.items()}, own)
    load_weights(engine, {name: tensor * 2 for name, tensor in weights.items()})
    assert_equal(training.weights(engine.module), {name: tensor * 2 for name, tensor in own.items()})


@needs_recorded_splits
@two_ranks
@pytest.mark.parametrize("family", ["Llama", "Phi3"])
def test_autotp_gives_back_the_model_that_it_split_also_with_fused_weights(ranks, family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 6}
    config = getattr(transformers, f"{family}Config")(vocab_size=101, pad_token_id=0, num_key_value_heads=2, **sizes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).bfloat16()
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    specs = [
        {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": (2, -1), "partition_dim": 0},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ]
    fused = {"partition_config": {"use_default_specs": False, "layer_specs": specs}} if family == "Phi3" else {}
    engine = Setup(1, extra={"tensor_parallel": {"autotp_size": 2, **fused}}).start(model).engine
    own = training.weights(model)
    assert sum(own[name].shape != whole[name].shape for name in whole) >= 2
    assert_equal(streamed(engine), whole)
    load_weights(engine, {name: -tensor for name, tensor in whole.items()})
    assert_equal(training.weights(model), {name: -tensor for name, tensor in own.items()})


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_that_offload_states_has_parked(ranks, stage):
    if stage == 3 and not HAS_GPU:
        pytest.skip("needs FusedAdam")
    need_module("deepspeed.runtime.zero.offload_states")
    setup = Setup(stage, optimizer="native" if stage == 3 else "configured")
    undisturbed, run = setup.start().train(4), setup.trained()
    if not hasattr(run.engine.optimizer, "offload_states"):
        pytest.skip("needs a newer DeepSpeed")
    precise = streamed(run.engine, master=True)
    load_weights(run.engine, other_weights())
    run.engine.offload_states(include=["hp_params", "optim_states"], pin_memory=False)
    load_weights(run.engine, precise)
    assert_equal(streamed(run.engine, master=True), precise)
    run.engine.reload_states()
    assert run.train(2) == undisturbed[2:]
