"""Tells a model's matrices from its tables and vectors, and finds how each matrix is stored."""

from torch import nn

from longstride._structure.blocks import LISTS
from longstride._structure.groups import Group
from longstride._structure.layers import (
    CONVOLUTIONS,
    TRANSPOSED_CONVOLUTIONS,
    layers_in,
    owned_by,
    stores_outputs_as_columns,
    words_in,
)
from longstride.optim.muon.stage import TRANSPOSED

# In a parameter's own name, these words mark a table: values that are looked up, added or used one by one.
_TABLE_WORDS = {
    *("emb", "embed", "embedding", "embeddings", "table", "token", "tokens", "codebook", "codevectors"),
    *("pos", "position", "positional", "pe", "rel", "rpb", "freqs", "latents", "prompt", "prompts"),
    *("log", "imag", "scale", "gamma"),
}
# These words mark a matrix that activations are multiplied by.
_MATRIX_WORDS = {
    *("w", "wi", "wo", "wq", "wk", "wv", "weight", "weights", "kernel", "matrix", "proj", "projection"),
    *("expert", "experts", "router", "gate", "up", "down"),
    *("qkv", "fc", "mlp", "attn", "linear", "dense", "lora"),
}


def matrix_layouts(model: nn.Module) -> dict[nn.Parameter, Group]:
    """For each parameter that is a matrix, the options of a Muon group that say how it is stored."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    layouts = {}
    for module in model.modules():
        for name, param in owned_by(module):
            if (layout := _layout(module, parents.get(module), name, param)) is not None:
                layouts[param] = layout
    return layouts


def _layout(owner: nn.Module, parent: nn.Module | None, name: str, param: nn.Parameter) -> Group | None:
    if param.ndim < 2 or param.size(0) == 1 or param.numel() == param.size(0):
        return None
    if isinstance(owner, TRANSPOSED_CONVOLUTIONS):
        # With groups, the output channels lie along both of the first two dimensions.
        return None if owner.groups > 1 or param.size(1) == 1 else {"flatten": True, TRANSPOSED: True}
    if isinstance(owner, CONVOLUTIONS):
        return None if owner.groups > 1 and owner.groups == owner.in_channels else {"flatten": True}
    if 1 in param.shape[:3] or _is_table(owner, name, param):
        return None
    if param.ndim <= 3 and isinstance(is_transposed := getattr(owner, "is_transposed", None), bool):
        # transformers' experts multiply as this attribute says.
        return ({"flatten": False} if param.ndim == 3 else {}) | ({TRANSPOSED: True} if is_transposed else {})
    if param.ndim == 2:
        return {TRANSPOSED: True} if name == "weight" and stores_outputs_as_columns(owner) else {}
    if param.ndim == 3 and _experts_are_transposed(owner, parent, name, param):
        return {"flatten": False, TRANSPOSED: True}
    return {"flatten": param.ndim > 3}


def _is_table(owner: nn.Module, name: str, param: nn.Parameter) -> bool:
    """Whether a parameter of at least two dimensions is a table, and not a matrix.

    A module without layers computes with its own parameters, so they count as matrices. A module that has layers
    keeps its matrices in the layers, so its own parameters count as tables. A name can say otherwise.
    """
    words, class_words = words_in(name), words_in(type(owner).__name__)
    if words & _TABLE_WORDS:
        return True
    if isinstance(owner, nn.Linear):
        return False
    if param.ndim == 2 and _holds_blocks(owner):
        return True  # A matrix beside the blocks is an embedding or an output layer.
    if any(map(layers_in, owner.children())):
        return not words & _MATRIX_WORDS
    if param.ndim == 3 and not (words | class_words) & _MATRIX_WORDS:
        return True  # Such as XLNet's (width, heads, head width), which is no stack of matrices.
    return bool(class_words & {"embed", "embedding", "embeddings", "position", "positional", "quantizer"})


def _holds_blocks(module: nn.Module) -> bool:
    """Whether a child or grandchild is a list of blocks, and not just of single layers."""
    near = [each for child in module.children() for each in (child, *child.children())]
    lists = [each for each in near if isinstance(each, LISTS) and layers_in(each)]
    return any(any(item.children()) for each in lists for item in each.children())


def _experts_are_transposed(
    owner: nn.Module, parent: nn.Module | None, name: str, param: nn.Parameter
) -> bool:
    """Whether a stack has the shape (experts, inputs, outputs)."""
    own = dict(owned_by(owner))
    experts, rows, columns = param.shape
    for bias in (own.get(f"{name}_bias"), own.get(name.replace("weight", "bias")), own.get(f"b{name[1:]}")):
        if rows != columns and bias is not None and bias.numel() in (experts * rows, experts * columns):
            return bias.numel() == experts * columns
    for attribute in ("out_features", "output_size"):
        if rows != columns and hasattr(owner, attribute) and name == "weight":
            return getattr(owner, attribute) == columns
    # The gate and the up projection together have twice as many outputs as the down projection has inputs.
    shapes = [tuple(each.shape[1:]) for each in own.values() if each.ndim == 3 and each.size(0) == experts]
    if any(down[::-1] == (inputs, outputs / 2) for inputs, outputs in shapes for down in shapes):
        return True
    # The first of several stacks reads what the router reads.
    near = [layer for module in (owner, parent) if module is not None for layer in layers_in(module)]
    width = next((layer.inputs for layer in near if layer.outputs == experts), None)
    return len(shapes) > 1 and shapes[0][0] == width != shapes[0][1]
