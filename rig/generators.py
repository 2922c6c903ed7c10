"""A real vLLM on a CPU, and tiny models for it. It needs the environment of `make test-vllm`."""

import contextlib
import importlib.util
import os

import pytest
import torch
import transformers

from .training import device

needs_vllm = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="run it with `make test-vllm`")

VARIABLES = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# vLLM's attention on a CPU needs heads of 64.
SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.05}
PROMPT = [(7 * number) % 120 + 3 for number in range(40)]  # Longer than a block of the prefix cache.


def model(kind="LlamaForCausalLM", seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**SIZES | settings)).to(torch.bfloat16)


@contextlib.contextmanager
def running(folder, mode, **options):
    """`mode` is "here", "apart", or "each": in this process, on every rank of a group."""
    os.environ.update(VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING=str(int(mode == "apart")))
    import vllm

    if mode == "each":
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # It asks for them, and uses the existing group.
    options = {"distributed_executor_backend": "external_launcher" if mode == "each" else "uni", "seed": 0} | options
    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        kv_cache_memory_bytes=2**24,
        **options,
    )
    try:
        yield llm
    finally:
        if mode == "apart":
            llm.llm_engine.engine_core.shutdown()


def next_token(llm, **options):
    """vLLM's log-probabilities after the prompt. They come through its prefix cache."""
    import vllm

    params = vllm.SamplingParams(max_tokens=1, logprobs=20, temperature=0, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False, **options)
    return {token: entry.logprob for token, entry in result.outputs[0].logprobs[0].items()}


def distance(llm, engine, **options):
    """Needs every rank. The largest difference between the engine's log-probabilities and vLLM's."""
    with torch.no_grad():
        expected = engine(input_ids=torch.tensor([PROMPT], device=device())).logits[0, -1].float().log_softmax(-1)
    return (
        None
        if llm is None
        else max(abs(value - expected[token].item()) for token, value in next_token(llm, **options).items())
    )
