"""A moving average of the weights, as TensorFlow's ExponentialMovingAverage keeps it."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, updates: int) -> None:
    """Move `average` towards `model`, batch-norm statistics included.

    The decay starts low, or with 0.9999 the initial weights would dominate for 10,000 updates.
    """
    # A tensor, because XLA may compile a new graph for each value of a number.
    share = 1 - min(decay, (1 + updates) / (10 + updates))
    weight = torch.tensor(share, dtype=torch.float32, device="cpu")
    weight = weight.to(next(model.parameters()).device)
    for averaged, current in zip(average.parameters(), model.parameters(), strict=True):
        _local(averaged).lerp_(_local(current), weight)
    for (name, buffer), latest in zip(average.named_buffers(), model.buffers(), strict=True):
        if name.endswith(("running_mean", "running_var")):
            buffer.lerp_(latest, weight)
        else:
            buffer.copy_(latest)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
