"""Models whose passes leave parameters out, and losses that couple examples, for recipes on several ranks."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from tests.train import own


class Block(nn.Module):
    """With `experts`, an example takes the one that its `choice` names, and an expert with none is not called."""

    def __init__(self, width, experts=0):
        super().__init__()
        self.layer, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, hidden, choice):
        hidden = hidden + self.dropout(self.layer(hidden).tanh())
        for number, expert in enumerate(self.experts):
            if (chosen := choice == number).any():
                hidden = hidden + chosen[:, None] * expert(hidden).tanh()
        return hidden


class Net(nn.Module):
    """`unused` is "never", "always" for a layer and a scalar, or "at times" for experts. `skips` drops blocks."""

    def __init__(self, unused="never", dtype="float32", skips=None, width=72, declares=False):
        super().__init__()
        self.first = nn.Linear(6, width)
        self.blocks = nn.ModuleList(Block(width, experts=3 * (unused == "at times")) for _ in range(2))
        if unused == "always":
            self.spare, self.spare_scale = nn.Linear(width, width), nn.Parameter(torch.tensor(1.0))
        self.last, self.scale = nn.Linear(width, 3), nn.Parameter(torch.tensor(1.0))
        self.skips, self.layerdrop = skips, 0.5 * declares
        self.to(getattr(torch, dtype))

    def forward(self, inputs):
        # The experts are rare, so that a rank, and sometimes a whole batch, leaves one out.
        choice = torch.where(inputs[:, 3] > 0.7, inputs[:, 3:].argmax(1), -1)
        hidden = self.first(inputs.to(self.first.weight.dtype))
        for block in self.blocks:
            draw = {"torch": lambda: torch.rand(()), "python": random.random, None: lambda: 1}[self.skips]
            if not self.training or draw() > 0.5:
                hidden = block(hidden, choice)
        return self.scale * self.last(hidden).float()


class Contrastive(own.Tempered):
    """Draws the examples of a class together, at a learnt temperature."""

    def forward(self, outputs, targets):
        embedded = F.normalize(outputs.float() @ self.prototypes, dim=1)
        scores = (self.scale * embedded @ embedded.T).float().log_softmax(1)
        return -(scores * (targets[:, None] == targets)).mean()


def captions():
    from tests.models import MODELS
    from tests.train.whole_batch import examples_of

    return (examples_of(MODELS["clip"].batch(13)[0], torch.zeros(13), 13),) * 2


def clip():
    from tests.models import MODELS

    return MODELS["clip"].build()
