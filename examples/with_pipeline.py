"""Train with Muon in a pipeline of two stages: torchrun --standalone --nproc-per-node 2 with_pipeline.py OUT"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import cross_entropy

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

has_gpus = torch.cuda.device_count() >= 2
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
rank = dist.get_rank()

torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Linear(33, 21), nn.ReLU(), nn.Linear(21, 4))
part = (model[:3], model[3:])[rank].to(device)

# The stage comes before the groups. It shows muon_groups that the first stage's last layer is no head.
stage = PipelineStage(part, rank, 2, device)
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=cross_entropy)

# With norm_group, max_grad_norm takes the norm of both stages' gradients.
lr = ls.schedules.warmup(ls.schedules.cosine(0.05, 0.0, steps=STEPS - 4), steps=4)
groups = ls.muon_groups(part)
optimizer = ls.Muon(groups, lr=lr, weight_decay=0.01, max_grad_norm=0.25, norm_group=dist.group.WORLD)

checkpoint = args.out / f"stage-{rank}.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint)
    part.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

while optimizer.applied_updates < args.stop:
    optimizer.zero_grad()
    if stage.is_first:
        schedule.step(inputs.to(device))
    else:
        schedule.step(target=targets.to(device), losses=(losses := []))
        print(f"update {optimizer.applied_updates + 1}: loss {torch.stack(losses).mean():.3f}")
    optimizer.step()

torch.save({"model": part.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
dist.destroy_process_group()
