"""A model's head, which fine-tuning may replace."""

from itertools import takewhile

from torch import nn

from longstride.optim.depth import blocks_in
from longstride.optim.groups import select


def head_of(model: nn.Module) -> set[str]:
    """The names of the tensors in the output layer, and in any layers that lie between it and the last block."""
    output = select(model, "output", "")
    in_blocks = {id(param) for block in blocks_in(model) for param in block.parameters()}
    after_blocks = takewhile(lambda key: key not in in_blocks, map(id, reversed(list(model.parameters()))))
    # An output layer that is tied to the embedding is no head of its own.
    chosen = (output | set(after_blocks if in_blocks else ())) - select(model, "embedding", "")
    names = {name for name, param in model.named_parameters(remove_duplicate=False) if id(param) in chosen}
    layers = {name.rpartition(".")[0] for name in names}
    return names | {name for name, _ in model.named_buffers() if name.rpartition(".")[0] in layers}


def is_in_a_list(model: nn.Module, name: str) -> bool:
    """Whether a tensor of this name would lie in one of the model's lists of layers, had the model one."""
    return any(
        isinstance(module, nn.Sequential | nn.ModuleList) and (not path or name.startswith(f"{path}."))
        for path, module in model.named_modules()
    )
