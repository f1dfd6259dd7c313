"""A model's weights alone: those that a run starts from, and those that it ends with."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longstride.train.checkpoint import shards
from longstride.train.data.batches import map_tensors
from longstride.train.distributed.cluster import Cluster
from longstride.train.errors import TrainingError
from longstride.train.paging import Pager
from longstride.train.storage import read_tensors


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a plain `state_dict`, or the evaluated weights of one of the trainer's checkpoints."""
    weights = saved = read_tensors(path)
    if isinstance(saved, dict) and "format_version" in saved:
        part = "average" if saved.get("average") else "model"
        weights = saved.get(part)
        if "shards" in saved:
            shards.verify(path, saved)
            if problem := misfit(saved[part], model):
                raise TrainingError(f"The weights in {path} do not fit the model: {problem}.")
            weights = shards.read(path, saved, part, into=model.state_dict())
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError, AttributeError) as error:
        detail = " ".join(str(error).split())[:600]
        raise TrainingError(f"The weights in {path} do not fit the model: {detail}") from None


def misfit(weights: dict[str, Any], model: nn.Module) -> str | None:
    """The first difference in names or shapes."""
    old, new = (
        {key: tuple(getattr(value, "shape", ())) for key, value in each.items()}
        for each in (weights, model.state_dict())
    )
    for key in old | new:
        if old.get(key) != new.get(key):
            return f"{key} is {old.get(key, 'absent')} in the file and {new.get(key, 'absent')} in the model"
    return None


def final_weights(model: nn.Module, cluster: Cluster, scratch: Path) -> dict[str, Any]:
    """A plain `state_dict` on rank 0's host. Every rank calls this.

    It is as safetensors wants it: each tensor is contiguous and, even if tied, in memory of its own.
    """
    pager = Pager(scratch)

    def on_host(tensor: Tensor) -> Tensor | None:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if not cluster.is_main:
            return None
        copy = whole.cpu().clone(
            memory_format=torch.contiguous_format if whole.layout == torch.strided else None
        )
        return pager.paged(copy) if isinstance(tensor, DTensor) else copy

    return map_tensors(on_host, model.state_dict())
