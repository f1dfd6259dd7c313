"""Fit a larger batch by recomputing activations. The optimizer needs to know nothing about it."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint_sequential

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
parser.add_argument("--segments", type=int, default=2, help="1 keeps every activation")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(3)]
model = nn.Sequential(*blocks, nn.Linear(16, 4))

lr = ls.schedules.warmup(ls.schedules.cosine(0.1, 0.0, steps=STEPS - 4), steps=4)
optimizer = ls.LAMB(ls.param_groups(model), lr=lr, weight_decay=0.01)

parts = {"model": model, "optimizer": optimizer}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

while optimizer.applied_updates < args.stop:
    outputs = checkpoint_sequential(model, args.segments, inputs, use_reentrant=False)
    cross_entropy(outputs, targets).backward()
    optimizer.step()
    optimizer.zero_grad()

torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
print(f"update {optimizer.applied_updates}: loss {cross_entropy(model(inputs), targets):.3f}")
