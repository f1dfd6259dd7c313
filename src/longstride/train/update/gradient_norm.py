"""The norm of all gradients, of which some may be sharded and others whole."""

from typing import Any

import torch
from torch import Tensor

from longstride import _torch
from longstride.train.update.stand_ins import is_sharded


def all_reduce_norm(gradients: list[Tensor]) -> Tensor:
    """Under FSDP2, some small parameters and the loss's parameters are whole on every rank, and count once."""
    norm = _norm(_torch.local_shards([each for each in gradients if not is_sharded(each)]))
    sharded: list[Any] = list(filter(is_sharded, gradients))
    if sharded:
        square = _norm(_torch.local_shards(sharded)).square()
        mesh = sharded[0].device_mesh  # Its last dimension shards, and any other dimension replicates.
        torch.distributed.all_reduce(square, group=mesh.get_group(mesh.ndim - 1))
        norm = (square + norm.square()).sqrt()
    return norm


def _norm(tensors: list[Tensor]) -> Tensor:
    """torch would round the norm of a 16-bit tensor to 16 bits."""
    return torch.nn.utils.get_total_norm(
        [
            torch.linalg.vector_norm(each, dtype=torch.float32) if each.itemsize == 2 else each
            for each in tensors
        ]
    )
