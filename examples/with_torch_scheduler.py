"""Train with LARS under torch's OneCycleLR, which cycles the momentum as well as the rate."""

import argparse
from pathlib import Path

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

torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4))

optimizer = ls.LARS(ls.param_groups(model), lr=0.5, trust_coefficient=0.05)
# As with any optimizer, build torch's scheduler before loading the optimizer's state.
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.5, total_steps=STEPS)

parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

while optimizer.applied_updates < args.stop:
    cross_entropy(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()

torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
print(f"update {optimizer.applied_updates}: loss {cross_entropy(model(inputs), targets):.3f}")
