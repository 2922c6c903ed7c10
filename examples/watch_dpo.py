"""DPO on a small Mixtral under ZeRO-2. With batches of varying length, reserved memory climbs in steps.

deepspeed --num_gpus 1 examples/watch_dpo.py [--remedy] [--plot timeline.png] [--tiny]
"""

import argparse
import copy

import deepspeed
import torch
from transformers import MixtralConfig, MixtralForCausalLM

import deepspeed_clean

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "steps_per_print": 10**6,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7},
}


def mixtral(tiny):
    width, layers, vocabulary = (32, 1, 200) if tiny else (512, 4, 32_000)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=vocabulary, use_cache=False, **sizes, **heads))


def margins(model, tokens):
    """For each pair, the log-probability of the chosen answer minus that of the rejected one."""
    scores = model(tokens).logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))
    chosen, rejected = scores.chunk(2)
    return chosen - rejected


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--remedy", action="store_true")
    parser.add_argument("--no-cudnn-attention", action="store_true", help="it keeps a plan for each length")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--plot", help="where to save the timeline")
    parser.add_argument("--tiny", action="store_true", help="a size for a CPU")
    parser.add_argument("--local_rank", help="passed by DeepSpeed's launcher")
    arguments = parser.parse_args()

    torch.backends.cuda.enable_cudnn_sdp(not arguments.no_cudnn_attention)
    torch.manual_seed(0)
    model = mixtral(arguments.tiny)
    reference = copy.deepcopy(model).eval()
    engine, *_ = deepspeed.initialize(model=model, config=CONFIG)
    reference.to(engine.device, torch.bfloat16)
    lengths = ((16 if arguments.tiny else 400) * (0.7 * torch.randn(arguments.steps)).exp()).clamp(4, 2048).int()

    with deepspeed_clean.watch(engine, remedy=arguments.remedy) as watch:
        for length in lengths.tolist():
            tokens = torch.randint(model.config.vocab_size, (4, length)).to(engine.device)
            with torch.no_grad():
                baseline = margins(reference, tokens)
            engine.backward(-torch.nn.functional.logsigmoid(0.1 * (margins(engine, tokens) - baseline)).mean())
            engine.step()
    report = watch.report()
    print(report)

    reserved, allocated = torch.cuda.max_memory_reserved() / 2**20, torch.cuda.max_memory_allocated() / 2**20
    print(f"peak: {reserved:,.0f} MiB reserved, {allocated:,.0f} MiB allocated")
    print(f"the host's heap grew by {(report.timeline[-1].heap - report.timeline[2].heap) / 2**20:,.0f} MiB")
    if arguments.plot:
        report.plot(arguments.plot)


if __name__ == "__main__":
    main()
