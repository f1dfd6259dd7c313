"""Train with LAMB in Lightning, with bfloat16 autocast and Lightning's own clipping."""

import argparse
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4))

    def training_step(self, batch):
        return cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        lr = ls.schedules.warmup(ls.schedules.cosine(0.1, 0.0, steps=STEPS - 4), steps=4)
        return ls.LAMB(ls.param_groups(self), lr=lr, weight_decay=0.01)


torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), batch_size=32)
model = Classifier()

trainer = lightning.Trainer(
    devices=1,
    max_epochs=args.stop // 4,  # Whole epochs: in mid-epoch, Lightning would start the loader over.
    accumulate_grad_batches=2,
    precision="bf16-mixed",
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
checkpoint = args.out / "last.ckpt"
trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
trainer.save_checkpoint(checkpoint)
