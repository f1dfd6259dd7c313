"""Frozen weights go into a file of their own, which is written once and serves all the checkpoints beside it.

That file holds each tensor under a digest of its name and values. A checkpoint holds placeholders and those digests.
A weight that has changed after all, as a teacher's moving average does, has another digest. It then goes into the
checkpoint, as a trained weight does.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longstride import _torch
from longstride.train.distributed.cluster import Cluster
from longstride.train.output.checkpoint.placeholders import is_large

PREFIX = "frozen-"
NAME = PREFIX + r"[0-9a-f]{16}\.pt"
# Fewer frozen weights than this are not worth a checkpoint that depends on a second file.
_FEWEST_BYTES, _LEAST_SHARE = 1 << 20, 0.1

Digests = dict[str, dict[str, str]]
"""For each part of a checkpoint, the digest of each of its frozen weights."""


class Record(TypedDict):
    """What a checkpoint's file says about its frozen weights."""

    file: str
    digests: Digests


def names_in(modules: Mapping[str, nn.Module | None]) -> dict[str, list[str]]:
    """The names of each module's frozen weights. There are none if they would save too little room."""
    tensors = {
        (part, name): each
        for part, module in modules.items()
        for name, each in ({} if module is None else module.state_dict(keep_vars=True)).items()
        if isinstance(each, nn.Parameter) and is_large(each)
    }
    sizes = {key: each.numel() * each.itemsize for key, each in tensors.items()}
    frozen = [key for key, each in tensors.items() if not each.requires_grad]
    if sum(map(sizes.__getitem__, frozen)) < max(_FEWEST_BYTES, _LEAST_SHARE * sum(sizes.values())):
        return {}
    return {part: [name for owner, name in frozen if owner == part] for part in modules}


def digests_of(tensors: Mapping[str, Mapping[str, Tensor]], cluster: Cluster) -> Digests:
    """Every rank calls this. A digest covers every rank's shard of a tensor, or else rank 0's whole tensor."""

    def own(tensor: Tensor) -> str:
        if not (isinstance(tensor, DTensor) or cluster.is_main):
            return ""
        (local,) = _torch.local_shards([tensor.detach()])
        return hashlib.sha256(local.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()

    by_rank = cluster.gather(
        {part: {name: own(each) for name, each in named.items()} for part, named in tensors.items()}
    )
    return {
        part: {
            name: _digest(
                [name, each.dtype, tuple(each.shape), *(of_rank[part][name] for of_rank in by_rank)]
            )
            for name, each in named.items()
        }
        for part, named in tensors.items()
    }


def file_name(digests: Iterable[str], is_sharded: bool) -> str:
    """A resumed run finds its file again by this name."""
    return f"{PREFIX}{_digest([is_sharded, *sorted(digests)])[:16]}.pt"


def _digest(values: list[Any]) -> str:
    # Without the empty digests of the other ranks, replicas give the same result on any number of ranks.
    return hashlib.sha256(ascii([each for each in values if each != ""]).encode()).hexdigest()[:32]
