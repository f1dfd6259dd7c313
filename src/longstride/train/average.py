"""A moving average of the weights, as TensorFlow's ExponentialMovingAverage keeps it."""

import torch
from torch import nn

from longstride import _torch

STATISTICS = ("running_mean", "running_var")


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, updates: int) -> None:
    """Move `average` towards `model`, batch-norm statistics included. Other buffers are copied.

    The decay starts low, or with 0.9999 the initial weights would dominate for 10,000 updates.
    """
    (averaged, copied), (current, latest) = _tensors(average), _tensors(model)
    weight: float | list[torch.Tensor] = 1 - min(decay, (1 + updates) / (10 + updates))
    if (device := averaged[0].device).type == "xla":
        # XLA may compile a new graph for each value of a number.
        weight = [torch.tensor(weight, dtype=torch.float32, device="cpu").to(device)] * len(averaged)
    _torch.lerp_all(averaged, current, weight)
    _torch.copy_all(copied, latest)


def _tensors(model: nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Those that are averaged, and those that are copied."""
    averaged = _torch.local_shards(list(model.parameters()))
    copied: list[torch.Tensor] = []
    for name, buffer in model.named_buffers():
        (averaged if name.endswith(STATISTICS) else copied).append(buffer)
    return averaged, copied
