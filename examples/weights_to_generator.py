"""Train a LoRA adapter under ZeRO-3, and hand the merged weights to a generator after each step, as RL loops do.

torchrun --nproc-per-node 2 examples/weights_to_generator.py [--model NAME]
"""

import argparse

import deepspeed
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
options = parser.parse_args()

deepspeed.init_distributed()
policy = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), LoraConfig(target_modules="all-linear"))
optimizer = torch.optim.AdamW([param for param in policy.parameters() if param.requires_grad], lr=1e-2)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6}}
engine, *_ = deepspeed.initialize(model=policy, optimizer=optimizer, config=config)

generator = AutoModelForCausalLM.from_pretrained(options.model).to(engine.device)  # A plain model on each rank.
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer("2 3 5 7 11 13 17 19", return_tensors="pt").input_ids.to(engine.device)

weights = deepspeed_clean.iter_weights(engine, merge_adapters=True)
for _ in range(4):
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    for name, tensor in weights:  # The values of this moment.
        generator.get_parameter(name).data.copy_(tensor)

print("Generated:", tokenizer.decode(generator.generate(tokens[:, :3], max_new_tokens=5)[0]))
engine.eval()
with torch.no_grad():
    difference = (generator(tokens).logits - engine(tokens).logits).abs().max()
print(f"Largest difference between the generator's logits and the policy's: {difference:.5f}")
