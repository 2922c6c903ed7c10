"""Real Trainers and Accelerators, on a small Llama."""

import os
import tempfile

import accelerate
import tokenizers
import torch
import transformers
from deepspeed import DeepSpeedEngine
from packaging.version import Version

from . import measure
from .ranks import HAS_GPU
from .training import work_around_gloo

VOCABULARY = 256
LENGTH = 16
# transformers has renamed the argument.
_NEW_NAME = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = {"activation_checkpointing" if _NEW_NAME else "gradient_checkpointing": True}

_DTYPE = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"


def load(folder, kind=transformers.AutoModelForCausalLM, dtype="auto"):
    return kind.from_pretrained(folder, **{_DTYPE: dtype})


def config(stage, offload=False, **extra):
    """A configuration in the style of transformers' manual, where the Trainer fills in what is `auto`."""
    zero = {"stage": stage, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 1000, "stage3_gather_16bit_weights_on_model_save": True}
    if offload:
        zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": True} for part in ("optimizer", "param")}
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    } | extra


def config_without_optimizer(stage):
    """Older releases of DeepSpeed take `torch_adam` out of a configuration, and its second engine would compile."""
    return {key: value for key, value in config(stage).items() if key != "optimizer"}


def llama(seed=0, kind=transformers.LlamaForCausalLM, **settings):
    """3.6 MiB in 16 bits, so that one forgotten copy is well over the limit."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 832, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = kind._from_config(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, **settings))
    model.config.pad_token_id = 0  # Only now: transformers 4.57 cannot initialise a padding row under ZeRO-3.
    return model


def tokenizer():
    words = ["[PAD]", "[EOS]", *map(str, range(2, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[PAD]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def rows(count=8):
    tokens = torch.randint(1, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def arguments(deepspeed, kind=transformers.TrainingArguments, **changes):
    work_around_gloo()
    settings = {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": 2,
        "max_steps": 2,
        "learning_rate": 1e-3,
        "bf16": True,
        "use_cpu": not HAS_GPU,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(deepspeed=deepspeed, **settings | changes)


def trainer(stage, model=llama, model_init=None, kind=transformers.Trainer, **changes):
    """`stage=None` makes a plain Trainer. The arguments come first, so that ZeRO-3 shards the model as it is built."""
    args = arguments(None if stage is None else config(stage), **changes)
    return kind(
        None if model_init else model(), args, train_dataset=rows(), eval_dataset=rows(4), model_init=model_init
    )


def trained(stage, **changes):
    made = trainer(stage, **changes)
    made.train()
    assert isinstance(made.model_wrapped, DeepSpeedEngine) == (stage is not None)
    return made


def plugin(stage):
    settings = config(stage, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=1)
    del settings["optimizer"]
    return accelerate.DeepSpeedPlugin(hf_ds_config=settings)


def accelerator(stage):
    return accelerate.Accelerator(deepspeed_plugin=plugin(stage), mixed_precision="bf16")


def prepared(accelerator, model):
    """Prepare and train, and return the handles: engine, optimizer, scheduler and loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(rows(4), batch_size=2)
    engine, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    assert isinstance(engine, DeepSpeedEngine)
    for batch in loader:
        loss = engine(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
    return engine, optimizer, scheduler, loss


def is_whole(model):
    return all(param.numel() and not hasattr(param, "ds_id") for param in model.parameters())


def process_state():
    """What makes the next model or Trainer use DeepSpeed without being asked to."""
    found = {
        "variable": "ACCELERATE_USE_DEEPSPEED" in os.environ,
        "zero.Init": transformers.integrations.is_deepspeed_zero3_enabled(),
        "plugin": accelerate.state.AcceleratorState._shared_state.get("deepspeed_plugins") is not None,
        "type": accelerate.PartialState._shared_state.get("distributed_type") == "DEEPSPEED",
    }
    return {name for name, is_set in found.items() if is_set}


def search(stage, trials, levels=None, **options):
    """Returns the Trainer, the best trial, and the MiB in use as each trial began to load its model."""
    levels = [] if levels is None else levels

    def model_init():
        levels.append(measure.settled() / measure.MIB)
        return llama()

    def space(trial):
        return {"learning_rate": trial.suggest_categorical("learning_rate", [10.0**-n for n in range(3, 8)])}

    made = trainer(stage, model_init=model_init)
    best = made.hyperparameter_search(space, n_trials=trials, backend="optuna", **options)
    return made, best, levels[1:]
