"""Train with LARS under accelerate, with gradient accumulation and a schedule as the rate."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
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

# There is no scheduler to prepare: the rate follows the updates, however many processes and micro-batches.
lr = ls.schedules.warmup(ls.schedules.polynomial(0.5, 0.0, steps=STEPS - 4), steps=4)
lars = ls.LARS(ls.param_groups(model), lr=lr, trust_coefficient=0.05)

accelerator = Accelerator(gradient_accumulation_steps=2)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), batch_size=32)
model, optimizer, loader = accelerator.prepare(model, lars, loader)
checkpoint = args.out / "checkpoint"
if checkpoint.exists():
    accelerator.load_state(checkpoint)

# Whole epochs, so that a resumed run has no batches to skip.
while lars.applied_updates < args.stop:
    for batch, labels in loader:
        with accelerator.accumulate(model):
            loss = cross_entropy(model(batch), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"update {lars.applied_updates}: loss {loss:.3f}")

accelerator.save_state(checkpoint)
