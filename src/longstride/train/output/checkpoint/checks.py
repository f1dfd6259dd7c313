"""Checks of the tensors that are saved or have been loaded. Every rank calls each check."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from longstride import _torch
from longstride.train.distributed.cluster import Cluster
from longstride.train.support.errors import DIVERGED_ADVICE, Diverged, TrainingError

# In 8-bit state, this scale marks a block that holds an infinity or a NaN. docs/memory.md has the format.
_INFINITE_SCALE = 255


def labelled(weights: Any, average: Any, optimizer: Any) -> dict[str, Tensor]:
    """The dense tensors of three `state_dict`s, each under a label for messages."""
    tensors = dict(weights) | {f"the average of {name}": value for name, value in average.items()}
    for name, entry in optimizer["state"].items():
        values = sorted(entry.items()) if isinstance(entry, Mapping) else []
        # A load may convert a state, such as 8-bit state for another memory format. The state's numbers show that.
        form = "".join(f" ({key} {value})" for key, value in values if isinstance(value, int))
        tensors |= {f"the optimizer's {key} of {name}{form}": value for key, value in values}
    return {label: each for label, each in tensors.items() if getattr(each, "layout", None) == torch.strided}


@torch.no_grad()
def check_finite_on_all_ranks(tensors: dict[str, Tensor], step: int, cluster: Cluster) -> None:
    """The loss shows a bad update only one update later, and by then the bad update would have been saved."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for label, tensor in zip(tensors, _torch.local_shards(list(tensors.values())), strict=True):
        are_scales = tensor.dtype == torch.uint8 and "_scales of " in label
        is_finite = tensor != _INFINITE_SCALE if are_scales else tensor.isfinite()
        by_device.setdefault(tensor.device, {})[label] = is_finite.all()
    broken = [
        label
        for flags in by_device.values()
        for label, flag in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True)
        if not flag
    ]
    if first := next(filter(None, cluster.gather(broken[:1])), None):
        raise Diverged(f"{first[0]} is not finite after update {step:,}. {DIVERGED_ADVICE}")


def check_replicas_agree(tensors: dict[str, Tensor], step: int, cluster: Cluster) -> None:
    """Stop if the ranks' copies of a tensor have drifted apart. A shard has copies if there are several groups."""
    complaint = (
        f"after update {step:,}, so the ranks are no longer training one model, and "
        "this update is not saved. Possible causes are a model that changes its weights outside the optimizer, "
        "as an Embedding with max_norm does; nodes with different processors or software; and faulty hardware."
    )
    own = _checksums({label: each for label, each in tensors.items() if not isinstance(each, DTensor)})
    _compare(own, cluster.broadcast(own), f"differs from rank 0's {complaint}", cluster)

    copied = {
        label: each
        for label, each in tensors.items()
        if isinstance(each, DTensor) and each.device_mesh.ndim > 1
    }
    if copied:
        own = _checksums({label: _torch.local_shard(each) for label, each in copied.items()})
        mesh = next(iter(copied.values())).device_mesh
        # This is the rank in the first group that holds the same shards.
        first = int(mesh.mesh[0, mesh.get_local_rank(1)])
        _compare(own, cluster.gather(own)[first], f"differs from rank {first}'s {complaint}", cluster)


def check_ranks_have_loaded(saved: dict[str, Tensor], loaded: dict[str, Tensor], cluster: Cluster) -> None:
    """Stop unless every rank now has the `saved` values, which only rank 0 holds."""
    wanted = cluster.broadcast(_checksums(saved) if cluster.is_main else {})
    complaint = "is not the checkpoint's after loading it. The file has not been changed."
    _compare(_checksums(loaded), wanted, complaint, cluster)


def _compare(own: Mapping[Any, int], wanted: Mapping[Any, int], complaint: str, cluster: Cluster) -> None:
    with cluster.fail_on_all_ranks():
        for key, checksum in own.items():
            if wanted.get(key, checksum) != checksum:
                raise TrainingError(f"On rank {cluster.rank}, {key[0]} {complaint}")


@torch.no_grad()
def _checksums(tensors: dict[str, Tensor]) -> dict[tuple[str, torch.dtype], int]:
    """The checksums do not depend on the memory format. The keys have the dtype, since a load may cast a tensor."""
    checksums = {}
    for label, tensor in tensors.items():
        whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()
        checksums[label, tensor.dtype] = zlib.crc32(
            whole.contiguous().view(-1).view(torch.uint8).numpy().data
        )
    return checksums
