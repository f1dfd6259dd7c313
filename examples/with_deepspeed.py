"""Train with Muon under DeepSpeed's ZeRO: torchrun --standalone --nproc-per-node 2 with_deepspeed.py OUT"""

import argparse
from pathlib import Path

import deepspeed
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
parser.add_argument("--stage", type=int, default=3, help="the stage of ZeRO")
args = parser.parse_args()

deepspeed.init_distributed()
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()

torch.manual_seed(0)
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Linear(33, 21), nn.ReLU(), nn.Linear(21, 4))

# There is no scheduler to pass: the learning rate moves once in an update, however often ZeRO calls `step`.
lr = ls.schedules.warmup(ls.schedules.cosine(0.05, 0.0, steps=STEPS - 4), steps=4)
optimizer = ls.Muon(ls.muon_groups(model), lr=lr, weight_decay=0.01)

config = {
    "train_batch_size": len(inputs),
    "gradient_clipping": 1.0,  # Under ZeRO, DeepSpeed clips in place of the optimizer's max_grad_norm.
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 10**6},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
if (args.out / "latest").exists():
    engine.load_checkpoint(args.out)

batch, labels = (each.chunk(ranks)[rank].to(engine.device) for each in (inputs, targets))
while optimizer.applied_updates < args.stop:
    loss = cross_entropy(engine(batch), labels)
    engine.backward(loss)
    engine.step()
    if rank == 0:
        print(f"update {optimizer.applied_updates}: loss {loss:.3f}")

engine.save_checkpoint(args.out)
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    if rank == 0:
        torch.save(model.state_dict(), args.out / "weights.pt")
torch.distributed.destroy_process_group()
