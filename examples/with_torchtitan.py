"""Muon and LAMB as optimizers of torchtitan 0.4. Import their classes into a recipe, or run this file to try them."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.functional import cross_entropy
from torchtitan.components.optim import BaseOptimizer, LRSchedulersContainer, OptimizersContainer

import longstride as ls


# torchtitan clips the gradients and drives the learning rate, so these take no max_grad_norm and no schedule.
class Muon(ls.Muon, BaseOptimizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        lr: float = 0.05
        momentum: float = 0.95
        weight_decay: float = 0.1

    def __init__(self, config, *, params):
        # A tensor of three dimensions is a stack of experts.
        options = {"momentum": config.momentum, "weight_decay": config.weight_decay, "flatten": False}
        super().__init__(params, lr=config.lr, **options)


class LAMB(ls.LAMB, BaseOptimizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        lr: float = 0.05
        weight_decay: float = 0.0
        adapt: bool = True

    def __init__(self, config, *, params):
        super().__init__(params, lr=config.lr, weight_decay=config.weight_decay, adapt=config.adapt)


# The first pattern that matches a parameter's name takes it. In a recipe: optim=Optim.Config(optimizer=OPTIMIZERS).
OPTIMIZERS = OptimizersContainer.Config(
    optimizers=[
        LAMB.Config(pattern=r"norm|bias", adapt=False),
        Muon.Config(pattern=r"^layers\."),
        LAMB.Config(pattern=r".*"),
    ]
)

if __name__ == "__main__":
    STEPS = 24

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "out", type=Path, help="the folder for checkpoints; a run that finds one there resumes"
    )
    parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
    args = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(256, 16)
    targets = inputs[:, :4].argmax(1)
    model = nn.Sequential()
    model.add_module("layers", nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Linear(33, 21), nn.ReLU()))
    model.add_module("output", nn.Linear(21, 4))

    # torchtitan's trainer builds, steps and saves these two in the same way.
    optimizers = OPTIMIZERS.build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=4).build(
        optimizers=optimizers, training_steps=STEPS
    )
    state = {"model": model, "optimizers": optimizers, "schedulers": schedulers, "step": 0}
    if (args.out / ".metadata").exists():
        dcp.load(state, checkpoint_id=args.out)

    while state["step"] < args.stop:
        optimizers.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizers.step()
        schedulers.step()
        state["step"] += 1
        print(f"update {state['step']}: loss {loss:.3f}")
    dcp.save(state, checkpoint_id=args.out)
