"""Register LAMB with timm's factory, and train a small ViT with layer-wise decay and timm's scheduler."""

import argparse
from pathlib import Path

import torch
from timm.models.vision_transformer import VisionTransformer
from timm.optim import OptimInfo, OptimizerRegistry
from timm.scheduler import CosineLRScheduler
from torch.nn.functional import cross_entropy

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
targets = torch.randint(3, (64,))
inputs = torch.randn(64, 3, 8, 8) + torch.eye(3)[targets, :, None, None]
model = VisionTransformer(img_size=8, patch_size=4, num_classes=3, embed_dim=16, depth=2, num_heads=2)

# timm reads an underscore in a name as the end of a prefix, so the name has none.
registry = OptimizerRegistry()
registry.register(OptimInfo("lslamb", ls.LAMB, has_betas=True, defaults={"dialect": "timm"}))
optimizer = registry.create_optimizer(model, "lslamb", lr=0.3, weight_decay=0.05, layer_decay=0.75)
scheduler = CosineLRScheduler(optimizer, t_initial=STEPS, warmup_t=4, t_in_epochs=False)

parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

for step in range(optimizer.applied_updates, args.stop):
    scheduler.step_update(step)
    cross_entropy(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()

torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
print(f"update {optimizer.applied_updates}: loss {cross_entropy(model(inputs), targets):.3f}")
