"""LoRA on BART under ZeRO-3, with both offloads, fp16 and 16 accumulation steps. Does memory climb in backward?

deepspeed --num_gpus 1 examples/watch_lora_bart.py [--zero-init] [--checkpointing reentrant] [--no-patch] [--tiny]
"""

import argparse

import deepspeed
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSeq2SeqLM, BartConfig
from transformers.integrations import HfDeepSpeedConfig

import deepspeed_clean


def config(accumulation):
    offload = {"device": "cpu", "pin_memory": True}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "steps_per_print": 10**6,
        "fp16" if torch.cuda.is_available() else "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": offload,
            "offload_param": offload,
            "reduce_bucket_size": 10**7,
        },
    }


def bart(tiny):
    """The size of bart-base, unless tiny."""
    width, layers, vocabulary = (32, 1, 200) if tiny else (768, 6, 50_265)
    sizes = {"layers": layers, "ffn_dim": 4 * width, "attention_heads": 4 if tiny else 12}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return AutoModelForSeq2SeqLM.from_config(
        BartConfig(vocab_size=vocabulary, d_model=width, use_cache=False, **halves)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag in ("--zero-init", "--no-patch", "--remedy", "--tiny"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--checkpointing", choices=("reentrant", "non-reentrant"))
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--accumulation", type=int, default=16)
    parser.add_argument("--local_rank", help="passed by DeepSpeed's launcher")
    arguments = parser.parse_args()

    if not arguments.no_patch:
        deepspeed_clean.patch()
    deepspeed.init_distributed()
    torch.manual_seed(0)
    settings = config(arguments.accumulation)
    # While this object lives, transformers builds and initializes its models under zero.Init.
    zero_init = HfDeepSpeedConfig(settings) if arguments.zero_init else None
    model = bart(arguments.tiny)
    del zero_init
    if arguments.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": arguments.checkpointing == "reentrant"})
        model.enable_input_require_grads()
    model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, target_modules=["q_proj", "v_proj"]))
    trainable = [param for param in model.parameters() if param.requires_grad]
    engine, *_ = deepspeed.initialize(model=model.train(), model_parameters=trainable, config=settings)
    shape = 4, 16 if arguments.tiny else 128

    with deepspeed_clean.watch(engine, remedy=arguments.remedy) as watch:
        for step in range(1, arguments.steps + 1):
            used = []
            for _ in range(arguments.accumulation):
                tokens = torch.randint(3, model.config.vocab_size, shape).to(engine.device)
                engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
                used.append(torch.cuda.memory_allocated() / 2**20)
                engine.step()
            print(f"step {step}: loss {loss:.4f}; after backward {used[0]:,.1f} MiB at first, {used[-1]:,.1f} at last")
    print(watch.report())


if __name__ == "__main__":
    main()
