"""Three sentence-transformers runs in one process. Each model is saved, and encodes, without DeepSpeed.

torchrun examples/sentence_transformers_runs.py OUTPUT_FOLDER [--model NAME] [--stage 2]
"""

import argparse

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("output")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--stage", type=int, default=3)
options = parser.parse_args()

pairs = Dataset.from_list([{"anchor": f"{n} {n + 1}", "positive": f"{n + 2} {n + 3}"} for n in range(2, 18)])
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 1_000_000},
}

for rate in (1e-4, 3e-4, 1e-3):
    args = SentenceTransformerTrainingArguments(
        f"{options.output}/{rate}",
        deepspeed=config,
        learning_rate=rate,
        bf16=True,
        max_steps=2,
        per_device_train_batch_size=4,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    model = SentenceTransformer(options.model)
    trainer = SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=MultipleNegativesRankingLoss(model))
    trainer.train()
    print(deepspeed_clean.release(trainer))  # On every rank. The loss has the plain model again, too.
    trainer.save_model()
    print("Encoded:", model.encode(["2 3"]).shape)
