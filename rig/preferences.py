"""A TRL trainer with a reference model."""

import datasets
import trl

from . import hugging_face as hf


def pairs():
    return datasets.Dataset.from_list(
        [{"prompt": f"{n} 3", "chosen": " 4 5 ", "rejected": " 6 7 "} for n in range(2, 10)]
    )


def dpo(stage, reference=hf.llama, lora=None, model=hf.llama, **changes):
    args = hf.arguments(hf.config_without_optimizer(stage), trl.DPOConfig, **changes)
    return trl.DPOTrainer(
        model(), reference(), args=args, train_dataset=pairs(), processing_class=hf.tokenizer(), peft_config=lora
    )
