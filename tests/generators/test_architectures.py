"""What `send_weights` sends fills the model classes of vLLM's makers as a `save_pretrained` folder does."""

import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import deepspeed_clean
from deepspeed_clean.engine.listing import Weight
from deepspeed_clean.vllm_plugin import rehearsal
from deepspeed_clean.weights import sending

from rig import generators
from rig.generators import SIZES, model
from rig.training import Setup

pytestmark = generators.needs_vllm

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64}
DEEPSEEK = (
    EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "head_dim": 32}
)


def idefics3():
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 56, "patch_size": 14}
    config = transformers.Idefics3Config(vision_config=vision, text_config=SIZES, image_token_id=127, pad_token_id=0)
    return transformers.Idefics3ForConditionalGeneration(config).bfloat16()


def blip2():
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Blip2Config(
        vision_config=small | {"image_size": 28, "patch_size": 14},
        qformer_config=small | {"encoder_hidden_size": 64},
        text_config=SIZES | {"model_type": "opt", "ffn_dim": 128},
        image_token_index=127,
    )
    return transformers.Blip2ForConditionalGeneration(config).bfloat16()


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=128, n_embd=128, n_layer=2, n_head=2, activation_function="relu")
    ).bfloat16()


ARCHITECTURES = {
    "llama": model,
    "mistral": lambda: model("MistralForCausalLM"),
    "qwen2": lambda: model("Qwen2ForCausalLM"),
    "qwen3, tied": lambda: model("Qwen3ForCausalLM", tie_word_embeddings=True),
    "gemma2": lambda: model("Gemma2ForCausalLM"),
    "phi3": lambda: model("Phi3ForCausalLM", pad_token_id=0),
    "granite": lambda: model("GraniteForCausalLM"),
    "neox": lambda: model("GPTNeoXForCausalLM"),
    "opt": lambda: model("OPTForCausalLM", ffn_dim=128),
    "gpt2": gpt2,
    "mixtral": lambda: model("MixtralForCausalLM", num_local_experts=4),
    "qwen2 moe": lambda: model("Qwen2MoeForCausalLM", num_experts=4, shared_expert_intermediate_size=64, **EXPERTS),
    "qwen3 moe": lambda: model("Qwen3MoeForCausalLM", num_experts=4, **EXPERTS),
    "deepseek v3": lambda: model("DeepseekV3ForCausalLM", topk_method="noaux_tc", scoring_func="sigmoid", **DEEPSEEK),
    "idefics3": idefics3,
    "blip2": blip2,
}


def makers_vllm():
    sys.path.insert(0, str(Path(sys.prefix, "makers")))
    os.environ.update(generators.VARIABLES, VLLM_TARGET_DEVICE="cpu")
    import vllm

    assert Path(vllm.__file__).is_relative_to(sys.path[0])
    return vllm


def filled(folder, load):
    """The parameters of vLLM's model for the folder, after `load(model)`. One that is not loaded keeps its 7s."""
    vllm = makers_vllm()
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = vllm.EngineArgs(
        str(folder), skip_tokenizer_init=True, max_model_len=64, enforce_eager=True
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
            parallel_state.initialize_model_parallel()
        made = initialize_model(config)
        for param in made.parameters():
            param.fill_(7)
        load(made)
    return dict(made.named_parameters())


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sample(0, "mixtral")
def test_the_values_are_those_of_a_folder(ranks, name, tmp_path):
    (made := ARCHITECTURES[name]()).save_pretrained(tmp_path)
    stream = deepspeed_clean.iter_weights(Setup(3).start(made).engine, merge_adapters=True, checkpoint_names=True)

    def send(target):
        weights = [Weight((each.name,), torch.Size(each.shape), each.dtype) for each in stream.metadata()]
        taken, _ = rehearsal.load(target, {weight.name: weight.on_meta() for weight in weights})
        assert all((param == 7).all() for param in target.parameters())
        assert sending._mismatch(weights, [{"taken": [taken[each.name] for each in weights], "lacking": []}]) is None
        for pair in stream:  # The smallest buckets there can be.
            target.load_weights([pair])

    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    expected, found = filled(tmp_path, lambda target: target.load_weights(saved.items())), filled(tmp_path, send)
    assert sorted(stream.names) == sorted(saved) and found.keys() == expected.keys()
    for key, values in expected.items():
        assert torch.equal(found[key], values) and not (values == 7).all(), key


@pytest.mark.parametrize("ranks", [2])
def test_vllms_senders_take_the_stream_as_their_source(ranks):
    """Their transports need a GPU. What they do with a source before that does not."""
    makers_vllm()
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerWeightTransferEngine as Sender

    expected = model().state_dict()
    engine = Setup(3).start(model()).engine
    assert ModuleSource(engine.module).metadata()[0].shape == (0,)
    source = deepspeed_clean.iter_weights(engine, checkpoint_names=True)
    for _ in range(2):
        if torch.distributed.get_rank():
            Sender(client=None, source=source, is_sender=False).send_weights()
        else:
            sent = dict(Sender._checked_iter(source, source.metadata()))
            assert sent.keys() == expected.keys() and all(torch.equal(sent[name], expected[name]) for name in sent)
