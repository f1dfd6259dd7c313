"""Train with LARC in an ignite engine, under one of ignite's own schedulers."""

import argparse
from pathlib import Path

import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, PiecewiseLinear
from torch import nn
from torch.nn.functional import cross_entropy

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
batches = list(zip(inputs.split(64), targets.split(64), strict=True))
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4))

optimizer = ls.LARC(ls.param_groups(model), lr=0.3, momentum=0.9, weight_decay=1e-4)
scheduler = PiecewiseLinear(optimizer, "lr", [(0, 0.0), (4, 0.3), (STEPS, 0.0)])
trainer = create_supervised_trainer(model, optimizer, cross_entropy)
trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)

parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "trainer": trainer}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    Checkpoint.load_objects(parts, checkpoint)
saver = DiskSaver(args.out, require_empty=False)
trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint(parts, saver, filename_pattern="{name}.{ext}"))

trainer.run(batches, max_epochs=args.stop // len(batches))
print(f"update {optimizer.applied_updates}: loss {cross_entropy(model(inputs), targets):.3f}")
