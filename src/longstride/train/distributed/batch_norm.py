"""Batch norm over all ranks. torch's SyncBatchNorm serves GPUs only, so the CPU has its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def synchronize_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    """Make a model's batch-norm layers use the statistics of all ranks. Their state keeps its names."""
    if device.type == "cpu":
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                layer.forward = partial(_normalize_over_ranks, layer, layer.forward)  # type: ignore[method-assign]
        return model
    if any(type(layer).__module__.startswith("timm.") for layer in model.modules()):
        from timm.layers import convert_sync_batchnorm

        # timm folds the activation into its batch norm, and torch's conversion would drop it.
        model = convert_sync_batchnorm(model)
    else:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.forward = partial(_in_float32_if_empty, layer.forward)  # type: ignore[method-assign]
    return model


def _in_float32_if_empty(own_forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """SyncBatchNorm sends its sums in float32, but a rank with no examples sends zeros in its input's dtype."""
    if inputs.numel() or inputs.itemsize > 2:
        return own_forward(inputs)
    return own_forward(inputs.float()).to(inputs.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverRanks.apply(grad)


def _normalize_over_ranks(layer: Any, own_forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if not layer.training:
        return own_forward(inputs)
    # In float64, so that the variance survives being taken as a difference of two sums.
    values = inputs.double().movedim(1, -1)
    rows = values.reshape(-1, layer.num_features)
    counts = rows.new_full((layer.num_features,), len(rows))
    count, total, squares = _SumOverRanks.apply(torch.stack([counts, rows.sum(0), rows.square().sum(0)]))
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        _track(layer, mean, variance * count / (count - 1).clamp(min=1))

    values = (values - mean) * torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        values = values * layer.weight
    if layer.bias is not None:
        values = values + layer.bias
    outputs = values.movedim(-1, 1).to(inputs.dtype)
    for folded_in in layer.children():  # timm's dropout and activation.
        outputs = folded_in(outputs)
    return outputs


@torch.no_grad()
def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    weight = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), weight)
    layer.running_var.lerp_(variance.to(layer.running_var.dtype), weight)
