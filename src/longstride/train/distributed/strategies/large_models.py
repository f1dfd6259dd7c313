"""Getting a large model into shards without every rank building all of it.

Only rank 0 runs the model's own initialisation, with the weights paged out to files. The other ranks build the
model on the meta device, and then get their shards one tensor at a time. The initial weights therefore equal the
initial weights of a run in one process. Initialising each shard by itself would give other weights.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.tensors import broadcast_into
from longstride.train.support.errors import TrainingError
from longstride.train.support.paging import Pager
from longstride.train.support.trees import tensors_of

_LARGE_MODEL = 50_000_000


def is_large(model: nn.Module) -> bool:
    """Whether a model is sharded for the sake of memory, so that no rank should hold all of it."""
    return sum(param.numel() for param in model.parameters() if not is_lazy(param)) >= _LARGE_MODEL


def build_on_meta_if_large(
    build: Callable[[bool], nn.Module], cluster: Cluster, scratch: Path | None
) -> tuple[nn.Module, bool]:
    """Return the model, and whether it is large. Only rank 0 is sure to have a large model's weights.

    The argument of `build` says whether to use the meta device. Every rank calls this.
    """
    model: Any = None
    outline, problem = None, ""
    with cluster.fail_on_all_ranks():
        if cluster.is_main:
            with Pager(scratch):
                model = build(False)
            if is_large(model) and any(map(is_lazy, _named_tensors(model).values())):
                problem = "the model has lazy layers"
            elif is_large(model):
                outline = _outline(model)
    outline = cluster.broadcast(outline)
    with cluster.fail_on_all_ranks():
        if model is None and outline is not None:
            try:
                model = _checked_meta_model(build, outline)
            except TrainingError as error:
                problem = str(error)
        if model is None:
            model = build(False)
            if outline is not None and _outline(model) != outline:
                raise TrainingError(f"Ranks 0 and {cluster.rank} have built models with different tensors.")
    if (problem := max(cluster.gather(problem))) and cluster.is_main:
        warnings.warn(f"Each rank builds the whole model, as the meta device cannot: {problem}", stacklevel=2)
    return model, outline is not None


def _checked_meta_model(build: Callable[[bool], nn.Module], outline: Any) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):  # torch warns that loading weights has no effect there.
        model = build(True)
    if _outline(model) != outline:
        raise TrainingError("the model has other tensors on that device.")
    # Rank 0 will send the parameters and the buffers. Any other tensor would stay without values.
    sent = set(map(id, _named_tensors(model).values()))
    for prefix, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            if any(tensor.is_meta and id(tensor) not in sent for tensor in tensors_of(value)):
                raise TrainingError(
                    f"{prefix}.{name} holds a tensor that is neither a parameter nor a buffer."
                )
    return model


def move_to_meta(model: nn.Module) -> dict[str, Tensor]:
    """Move the parameters and buffers to the meta device, and return what they held. Ties are kept."""
    return {
        name: _empty_in_place(tensor, torch.device("meta")) for name, tensor in _named_tensors(model).items()
    }


def _empty_in_place(tensor: Tensor, device: torch.device) -> Tensor:
    """Give a tensor new memory on `device`, and return a tensor with its former memory."""
    other = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if isinstance(tensor, nn.Parameter):
        other = nn.Parameter(other, tensor.requires_grad)
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)
    return other


@torch.no_grad()
def fill_shards(model: nn.Module, weights: dict[str, Tensor], cluster: Cluster) -> None:
    """Give a model that was sharded on the meta device its memory, and rank 0's `weights`."""
    for param in model.parameters():
        # `to_empty` would make a new parameter for each module that shares this parameter.
        if not isinstance(param, DTensor):
            _empty_in_place(param, cluster.device)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=cluster.device)
    replacements: dict[int, Tensor] = {}
    for name, buffer in buffers.items():  # `to_empty` has untied any shared buffers.
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, replacements.setdefault(id(buffer), model.get_buffer(name)))

    for name, tensor in _named_tensors(model).items():
        broadcast_into(tensor, weights[name], cluster)


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _outline(model: nn.Module) -> list[Any]:
    """All that describes a model's tensors, except their values."""
    return [
        (name, each.shape, each.dtype, each.requires_grad) for name, each in _named_tensors(model).items()
    ]
