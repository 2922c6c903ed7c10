"""Two Lightning fits in one process, each ending in an ordinary checkpoint. Lightning's strategy needs a GPU.

python examples/lightning_fit.py OUTPUT_FOLDER
"""

import sys

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

import deepspeed_clean


class Autoencoder(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(256, 32), torch.nn.Linear(32, 256))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


output = sys.argv[1]
loader = torch.utils.data.DataLoader(torch.randn(32, 256), batch_size=8)

for stage in (2, 3):
    strategy = DeepSpeedStrategy(stage=stage, reduce_bucket_size=10**6)
    trainer = Trainer(strategy=strategy, max_epochs=1, enable_checkpointing=False, default_root_dir=output)
    trainer.fit(Autoencoder(), loader)
    print(deepspeed_clean.release(trainer))  # On every rank.
    trainer.save_checkpoint(f"{output}/zero{stage}.ckpt")  # One file, which `load_from_checkpoint` opens.
