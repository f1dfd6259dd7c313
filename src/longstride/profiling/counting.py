"""Counts the FLOPs of an update's products, and the bytes that its collectives send, by watching every operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry

from longstride import _torch
from longstride.train.distributed.cluster import Cluster
from longstride.train.support.trees import tensors_of

_Mode: Any = _torch.dispatch_mode()


class OperatorCounter(_Mode):
    """Forward passes that are run again to save memory are not the model's FLOPs, and do not count.

    Attributes:
        flops_multiple: How many times each FLOP counts.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._cluster, self._counts_flops = cluster, False
        self.flops, self.flops_multiple, self.bytes_sent = 0.0, 1.0, 0.0

    @contextmanager
    def counting_flops(self, is_on: bool) -> Iterator[None]:
        before, self._counts_flops = self._counts_flops, is_on
        yield
        self._counts_flops = before

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then calls operators on the local shards, which come here too.
        result = operator(*args, **kwargs or {})
        if operator.namespace in ("c10d", "_c10d_functional"):
            self.bytes_sent += self._bytes_of(operator.overloadpacket.__name__.replace("_", ""), args, result)
        elif self._counts_flops and not _torch.is_recomputing():
            self.flops += self.flops_multiple * _flops_of(operator.overloadpacket, args, kwargs or {}, result)
        return result

    def _bytes_of(self, name: str, args: Any, result: Any) -> float:
        """What a rank sends in a ring, which is what NCCL and gloo use for large messages."""
        boxed = [each for each in args if isinstance(each, torch.ScriptObject)]
        ranks = dist.ProcessGroup.unbox(boxed[0]).size() if boxed else self._cluster.world_size
        sizes = [
            sum(each.nbytes for each in tensors_of(value)) for value in (*args, None if boxed else result)
        ]
        whole = max(sizes, default=0) * (ranks - 1) / ranks
        if "alltoall" in name and boxed:
            return sizes[1]  # The second argument is the input, and has no part for this rank itself.
        # gloo has no reduce-scatter of its own, and all-reduces the whole tensor.
        if "allreduce" in name or ("reducescatter" in name and self._cluster.device.type == "cpu"):
            return 2 * whole
        return whole if any(kind in name for kind in ("gather", "scatter", "broadcast", "alltoall")) else 0


def _flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> float:
    """torch has formulas for most products. Causal attention counts in full, as is usual for MFU."""
    name = operator.__name__
    if "scaled_dot_product" in name and "math" not in name:
        query, key = args[1:3] if "backward" in name else args[:2]
        return (8 if "backward" in name else 4) * query.numel() * key.shape[-2]
    if "linear_cross_entropy" in name:
        # The forward call also computes the gradients of the hidden states and of the weight.
        hidden, weight = args[:2]
        return 2 * len(hidden) * weight.numel() * (1 + hidden.requires_grad + weight.requires_grad)
    if name == "_grouped_mm":
        left, right = args[:2]
        return 2 * (left if right.ndim == 3 or left.ndim == 2 else left[0]).numel() * right.shape[-1]
    formula = flop_registry.get(torch.ops.aten.addmm if name == "addmm_" else operator)
    return 0 if formula is None else formula(*args, **kwargs, out_val=result)
