"""Train with LAMB in Lightning, sharded over several processes with FSDP2."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
parser.add_argument("--devices", type=int, default=2)
parser.add_argument("--accelerator", default="cpu")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.ReLU(), nn.Linear(33, 4))

    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        # The trust ratios and the clip use the norms of whole tensors, not of this rank's shards.
        lr = ls.schedules.warmup(ls.schedules.cosine(0.1, 0.0, steps=STEPS - 4), steps=4)
        return ls.LAMB(ls.param_groups(self), lr=lr, weight_decay=0.01, max_grad_norm=0.5)


torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
data = torch.utils.data.TensorDataset(inputs, targets)
model = Classifier()

trainer = lightning.Trainer(
    accelerator=args.accelerator,
    devices=args.devices,
    strategy=ModelParallelStrategy(data_parallel_size=args.devices, tensor_parallel_size=1),
    max_epochs=args.stop // 4,  # Whole epochs: in mid-epoch, Lightning would start the loader over.
    logger=False,
    enable_checkpointing=False,
)
checkpoint = args.out / "last.ckpt"
loader = torch.utils.data.DataLoader(data, batch_size=64 // args.devices)
trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
trainer.save_checkpoint(checkpoint)

weights = {name: param.detach().full_tensor() for name, param in model.named_parameters()}
if trainer.is_global_zero:
    torch.save(weights, args.out / "weights.pt")
torch.distributed.destroy_process_group()
