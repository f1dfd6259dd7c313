"""Files of weights: the file that a run starts from, and the files that it ends with."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.tensors import gather_to_host
from longstride.train.model.weight_files import is_safetensors, read_safetensors
from longstride.train.model.weights import misfit
from longstride.train.output.checkpoint.contents import Checkpoint, is_checkpoint, state_of_parameters
from longstride.train.support.paging import Pager
from longstride.train.support.storage import read_tensors, write_tensors
from longstride.train.support.trees import map_tensors

WEIGHTS_FILE, LOSS_FILE = "weights.pt", "loss.pt"


def read_weights(path: Path, model: nn.Module) -> Any:
    """Read a `state_dict`, safetensors, or the evaluated weights of a checkpoint, which may overwrite `model`'s."""
    if is_safetensors(path):
        return read_safetensors(path)
    saved = read_tensors(path)
    if not is_checkpoint(saved):
        return saved
    return Checkpoint.from_contents(path, saved).with_frozen_weights().evaluated_weights(model)


def load_loss_parameters(loss: nn.Module, path: Path) -> str:
    """Give a loss the parameters that go with a run's weights or checkpoint. Return a note, which may be empty."""
    if not any(param.requires_grad for param in loss.parameters()):
        return ""
    if path.name == WEIGHTS_FILE and path.with_name(LOSS_FILE).is_file():
        state = read_tensors(path.with_name(LOSS_FILE))
    else:
        state = (checkpoint := Checkpoint.peek(path)) and checkpoint.with_frozen_weights().loss_state
    if not state or misfit(state, loss):
        return f"{path} comes with no parameters that fit the loss, which is left as newly made."
    # Buffers, such as class weights, belong to the new recipe.
    loss.load_state_dict(state_of_parameters(state, loss), strict=False)
    return ""


def gather_weights(model: nn.Module, cluster: Cluster, scratch: Path) -> dict[str, Any]:
    """Return a plain `state_dict` in rank 0's host memory. Every rank calls this.

    As safetensors requires, each tensor is contiguous and has its own memory, even if it is tied.
    """
    pager = Pager(scratch)

    def gather(tensor: Tensor) -> Tensor | None:
        if (whole := gather_to_host(tensor, cluster)) is None:
            return None
        own = whole.clone(memory_format=torch.contiguous_format if whole.layout == torch.strided else None)
        return pager.paged(own) if isinstance(tensor, DTensor) else own

    return map_tensors(gather, dict(model.state_dict()))


def write_weights(weights: dict[str, Any], loss: nn.Module | None, folder: Path) -> None:
    """The loss's parameters and buffers get their own file, so that the weights load into the bare model."""
    write_tensors(folder / WEIGHTS_FILE, weights)
    if loss is not None and (state := dict(loss.state_dict())):
        write_tensors(folder / LOSS_FILE, map_tensors(Tensor.cpu, state))
