"""One trial of a sweep, and each way of ending it."""

import functools
import gc
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import transformers.trainer  # Users have it imported, and its objects are most of what a collection costs.
from accelerate import Accelerator, DeepSpeedPlugin

import deepspeed_clean

from rig.training import device

# A Llama's width, inner width, layers and vocabulary; the tokens in a batch; and the size of the gradients' bucket.
SIZES = {
    "tiny": (64, 128, 1, 100, 4, 10**5),
    "10M": (384, 1024, 5, 2000, 4, 10**6),
    "100M": (768, 2048, 12, 10_000, 4, 10**7),
    "0.5B": (2048, 5632, 8, 32_000, 128, 5 * 10**7),
    "1B": (2048, 5632, 20, 32_000, 128, 5 * 10**7),
    "1.6B": (1600, 4096, 48, 50_257, 128, 5 * 10**7),  # GPT-2 XL's width, depth and vocabulary.
    "2.8B": (2560, 6912, 33, 32_000, 128, 5 * 10**7),
}


@dataclass
class Handles:
    model: Any
    engine: Any
    optimizer: Any
    loss: Any = None
    accelerator: Any = None


def config_for(size, stage, offload):
    bucket = SIZES[size][-1]
    zero = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    parts = () if not offload else ("optimizer", "param") if stage == 3 else ("optimizer",)
    zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": True} for part in parts}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }


def accelerator_for(*setup):
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config_for(*setup), zero3_init_flag=False))


def llama(size):
    width, inner, layers, vocabulary, *_ = SIZES[size]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    with torch.device(device()):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=width // 64, **sizes))


def start(size, stage, offload, accelerator=None, fused_by_deepspeed=False, **zero):
    """Build a model, and train it for one step."""
    model, (vocabulary, length) = llama(size), SIZES[size][3:5]
    kind = deepspeed.ops.adam.FusedAdam if fused_by_deepspeed else functools.partial(torch.optim.AdamW, fused=True)
    optimizer = kind(model.parameters())
    if accelerator is not None:
        handles = Handles(model, *accelerator.prepare(model, optimizer), accelerator=accelerator)
    else:
        config = config_for(size, stage, offload)
        config["zero_optimization"] |= zero
        handles = Handles(model, *deepspeed.initialize(model=model, optimizer=optimizer, config=config)[:2])
    tokens = torch.randint(vocabulary, (1, length), device=device())
    handles.loss = handles.engine(tokens, labels=tokens).loss
    handles.engine.backward(handles.loss)
    handles.engine.step()
    return handles


def drop(handles):
    handles.engine = handles.optimizer = handles.loss = None


def collect():
    gc.collect()
    torch.cuda.empty_cache()


def no_destroy(handles):
    drop(handles)
    collect()


def stock_held(handles):
    handles.engine.destroy()
    collect()


def stock_dropped(handles):
    handles.engine.destroy()
    no_destroy(handles)


def free_memory(handles):
    drop(handles)
    handles.accelerator.free_memory()


def full(handles):
    handles.engine.destroy(full=True, weights="device")


def full_discard(handles):
    handles.engine.destroy(full=True, weights="discard")


# The model is kept by all. "held" and "full" keep the engine, the optimizer and the loss too.
METHODS = {
    "no destroy": no_destroy,
    "stock, held": stock_held,
    "stock, dropped": stock_dropped,
    "free_memory": free_memory,
    "full": full,
    "full, discard": full_discard,
}


def clean_up(accelerator):
    """Free whatever a method has left, so that the next starts from the same level."""
    deepspeed_clean.unpatch()
    if accelerator is not None:
        deepspeed_clean.release(accelerator, weights="discard")
    for found in [each for each in gc.get_objects() if issubclass(type(each), deepspeed.DeepSpeedEngine)]:
        deepspeed_clean.release(found, weights="discard")
    # What ZeRO-3 leaves in a list of its own after the engine has gone.
    for model in [each for each in gc.get_objects() if type(each) is transformers.LlamaForCausalLM]:
        deepspeed_clean.release(model, weights="discard")
