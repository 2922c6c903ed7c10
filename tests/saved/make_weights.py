"""Writes folders with `save_weights`, for test_older_saves.py. Run it with a release first on the path.

From the root: `PYTHONPATH=RELEASE:. python tests/saved/make_weights.py tests/saved/weights-COMMIT`
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

import deepspeed_clean
from deepspeed_clean.weights import folders

SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True))


def adapters():
    torch.manual_seed(0)  # The base model is not in the save.
    base = llama()
    torch.seed()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    model.add_adapter("second", peft.LoraConfig(r=1, init_lora_weights=False))
    return model


MODELS = {"llama": llama, "mixtral": mixtral, "adapters": adapters}

if __name__ == "__main__":
    folders.FILE_BYTES = 4000
    for name, build in MODELS.items():
        deepspeed_clean.save_weights(model := build(), Path(sys.argv[1], name))
        state = {
            key: tensor.clone() for key, tensor in model.state_dict().items() if name != "adapters" or "lora" in key
        }
        torch.save(state, Path(sys.argv[1], f"{name}.pt"))
