"""Linear regression at fixed weights, whose gradient noise scale has a closed form."""

from contextlib import nullcontext

import torch
from torch import nn


class Regression:
    """With x ~ N(0, I) in d dimensions, an error δ in the weights and noise σ in the targets, the gradient
    x(δ·x − ε) has mean δ, and its covariance has the trace (d + 1)‖δ‖² + dσ². Here d = 20, ‖δ‖ = 1, σ = 2.
    """

    NOISE_SCALE = 21 + 20 * 4

    def __init__(self, device="cpu", seed=0):
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.model = nn.Linear(20, 1, bias=False).to(device)
        nn.init.constant_(self.model.weight, 20**-0.5)

    def update(self, noise, sizes, scale=lambda loss: loss):
        self.model.zero_grad()
        for turn, size in enumerate(sizes, start=1):
            last = turn == len(sizes)
            drawn = torch.randn(size, 21, generator=self.generator).to(self.device, non_blocking=True)
            with nullcontext() if last else getattr(self.model, "no_sync", nullcontext)():
                loss = (self.model(drawn[:, :20]) - 2 * drawn[:, 20:]).square().sum() / (2 * sum(sizes))
                with noise.measure(size, last=last):
                    scale(loss).backward()
