"""TRL's colocated vLLM, and OpenRLHF's classes."""

import os
import sys
import tempfile
import types

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import trl

import deepspeed_clean
from deepspeed_clean import openrlhf as for_openrlhf
from deepspeed_clean.callbacks import trl as for_trl

from rig import families, generators, training
from rig import hugging_face as hf
from rig.examples import output_of
from rig.generators import model
from rig.ranks import from_all
from rig.training import Setup

pytestmark = generators.needs_vllm


def for_colocated_vllm():
    os.environ.update(
        generators.VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )


@pytest.mark.parametrize("steps", [20])
@pytest.mark.sample(0)
def test_the_reward_of_the_grpo_example_rises(ranks, steps):
    for_colocated_vllm()
    output = output_of("grpo_vllm.py", f"--steps={steps}")
    rewards = list(map(float, output.split("Rewards:")[1].splitlines()[0].split()))
    assert sum(rewards[-4:]) > 2 * sum(rewards[:4]) and "colocated vLLM is still running" in output


def test_trl_syncs_once_for_each_generation_and_before_the_weights_sleep(ranks, tmp_path, monkeypatch):
    for_colocated_vllm()
    deepspeed_clean.patch()
    for part in (model(vocab_size=hf.VOCABULARY), hf.tokenizer()):
        part.save_pretrained(tmp_path)
    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64, "max_completion_length": 3}
    args = hf.arguments(
        hf.config_without_optimizer(3), trl.GRPOConfig, num_generations=2, learning_rate=0.1, **settings
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["2 3", "4 5"] * 2})
    trainer = trl.GRPOTrainer(
        str(tmp_path),
        lambda completions, **_: [0.0, 1.0],
        args,
        prompts,
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    generation, events = trainer.vllm_generation, []

    def noting(name, action):
        def call(*args, **kwargs):
            events.append((name, "weights" in deepspeed_clean.engine.view.Engine(trainer.model_wrapped).roles_asleep))
            return action(*args, **kwargs)

        return call

    monkeypatch.setattr(for_trl, "send_weights", noting("sync", for_trl.send_weights))
    monkeypatch.setattr(generation.llm, "generate", noting("generate", generation.llm.generate))
    generation.enable_sleep_mode = generation._llm_weights_sleeping = True  # On a CPU, vLLM's sleep frees nothing.
    for _ in range(2):
        for_trl.sleep_while_generating(trainer, folder=tmp_path)
    trainer.train()
    trainer._generate(["2 3"] * 2), trainer._generate(["2 3"] * 2)  # As in an evaluation, with no step between.
    assert events == [("sync", False), ("generate", True)] * 4
    generation.llm.wake_up()
    assert generators.distance(generation.llm, trainer.model_wrapped.module) < 0.05
    assert "colocated vLLM is still running" in str(deepspeed_clean.release(trainer))


def import_openrlhf():
    """It imports names from flash-attn, which exists only for CUDA, and calls them only for ring attention."""
    for name in ("flash_attn", "flash_attn.bert_padding", "flash_attn.utils", "flash_attn.utils.distributed"):
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(dict.fromkeys(["index_first_axis", "pad_input", "rearrange", "unpad_input", "all_gather"]))
    torch.cuda.synchronize = torch.cuda.current_stream = lambda *_: None
    from openrlhf.trainer.ray import ppo_actor, ppo_critic

    del sys.modules["flash_attn"]
    return ppo_actor, ppo_critic


class Wire:
    """In place of the NCCL group and the Ray actors that lead to vLLM's workers."""

    def __init__(self):
        self.announced, self.sent, self.update_weight = [], {}, types.SimpleNamespace(remote=self.announce)

    def announce(self, name, dtype, shape, empty_cache):
        self.announced.append((name, dtype, shape, empty_cache))

    def broadcast(self, tensor, src, stream):
        assert self.announced[-1][1:3] == (tensor.dtype, tensor.shape)
        self.sent[self.announced[-1][0]] = tensor


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.sample(1)
def test_openrlhfs_workers_sleep_and_stream(ranks, is_early):
    if is_early:
        for_openrlhf.install()
    ppo_actor, ppo_critic = import_openrlhf()
    for_openrlhf.install()
    ppo_actor.ray.get = lambda references: None

    made = peft.get_peft_model(
        model("MixtralForCausalLM", num_local_experts=2), peft.LoraConfig(target_modules=["q_proj"])
    )
    actor = ppo_actor.Actor(made)
    actor.model = engine = Setup(3).start(made).engine
    families.train(engine)
    workers = [
        kind.__ray_metadata__.modified_class for kind in (ppo_actor.PolicyModelActor, ppo_critic.CriticModelActor)
    ]
    policy, critic = map(object.__new__, workers)
    policy.actor, critic.critic = actor, Setup(2, offload="optimizer").trained().engine

    wire, policy.trainer = Wire(), object.__new__(ppo_actor.ActorPPOTrainer)
    args = types.SimpleNamespace(
        vllm=types.SimpleNamespace(), ds=types.SimpleNamespace(zero_stage=3, tensor_parallel_size=1)
    )
    vars(policy.trainer).update(actor=actor, vllm_engines=[wire], use_cuda_ipc=False, _model_update_group=wire)
    policy.trainer.strategy = types.SimpleNamespace(args=args)

    for worker in (policy, critic):
        worker.offload_states()
    assert not any(param.numel() for param in made.parameters())
    with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match="asleep"):
        engine.step()
    critic.critic.backward(critic.critic(training.batch()))  # With Adam on the host it stays awake.
    policy.broadcast_to_vllm()
    for worker in (policy, critic):
        worker.reload_states()

    deepspeed_clean.save_weights(engine, folder := from_all(tempfile.mkdtemp())[0], merge_adapters=True)
    if dist.get_rank() == 0:
        saved = hf.transformers.modeling_utils.load_state_dict(f"{folder}/model.safetensors")
        assert wire.sent.keys() == saved.keys() and all(torch.equal(wire.sent[name], saved[name]) for name in saved)
        assert [entry[3] for entry in wire.announced] == [False] * (len(saved) - 1) + [True]
    families.train(engine)
