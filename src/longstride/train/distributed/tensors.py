"""Sending tensors between the ranks. Every rank calls each of these functions."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from longstride import _torch
from longstride.train.distributed.cluster import Cluster

# Tensors with fewer elements than this are concatenated and sent in one message.
_SMALLEST_SENT_ALONE = 10_000


@torch.no_grad()
def broadcast_in_place(tensors: Iterable[Tensor], cluster: Cluster) -> None:
    """Give the tensors on every rank the values that they have on rank 0."""
    if cluster.world_size == 1:
        return
    small: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.numel() < _SMALLEST_SENT_ALONE:
            small[tensor.dtype].append(tensor)
        else:
            broadcast_into(tensor, tensor, cluster)
    for alike in small.values():
        dist.broadcast(joined := torch.cat([tensor.reshape(-1) for tensor in alike]), src=0)
        parts = joined.split([tensor.numel() for tensor in alike])
        _torch.copy_all(alike, [part.view(tensor.shape) for part, tensor in zip(parts, alike, strict=True)])


@torch.no_grad()
def broadcast_into(target: Tensor, source: Tensor, cluster: Cluster) -> None:
    """Copy rank 0's whole tensor `source` into `target`, which may be sharded. Only rank 0 reads `source`."""
    if cluster.is_main:
        # A broadcast sends memory as it lies, so a channels-last tensor would arrive scrambled.
        whole = source.detach().to(cluster.device, target.dtype).contiguous()
    else:
        whole = torch.empty(target.shape, dtype=target.dtype, device=cluster.device)
    if whole.numel():
        dist.broadcast(whole.view(-1).view(torch.uint8), src=0)  # Neither gloo nor NCCL carries int16.
    if isinstance(target, DTensor):
        sharded = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target, whole = _torch.local_shards([target, sharded])
    target.copy_(whole)


@torch.no_grad()
def average_gradients(params: Iterable[Tensor], cluster: Cluster) -> None:
    """Average small gradients over the ranks, in one message for each dtype. A missing gradient counts as zeros."""
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for param in params:
        by_dtype[param.dtype].append(param)
    for alike in by_dtype.values():
        gradients = [torch.zeros_like(param) if param.grad is None else param.grad for param in alike]
        joined = torch.cat([gradient.reshape(-1) for gradient in gradients]) / cluster.world_size
        dist.all_reduce(joined)
        for param, part in zip(alike, joined.split([param.numel() for param in alike]), strict=True):
            param.grad = part.view(param.shape)


@torch.no_grad()
def gather_to_host(tensor: Tensor, cluster: Cluster) -> Tensor | None:
    """Return the whole tensor in host memory on rank 0, and None on the other ranks. A placeholder is kept."""
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
    if not cluster.is_main:
        return None
    return whole if whole.is_meta else whole.cpu()
