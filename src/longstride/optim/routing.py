"""Decides which of a model's parameters Muon takes, and which go to AdamW."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from longstride.optim.groups import CONVOLUTIONS, Filter, declared_undecayed, select

# In a parameter's own name, these words mark a table that is looked up or added, and never multiplied by.
_TABLE_WORDS = {
    "emb",
    "embed",
    "embedding",
    "embeddings",
    "pos",
    "position",
    "positional",
    "table",
    "token",
    "tokens",
}


def muon_groups(
    model: nn.Module,
    *,
    adamw: Mapping[str, Any] | None = None,
    no_muon: Filter = ("embedding", "output"),
    no_decay: Filter = ("bias", "norm"),
    row_blocks: Mapping[str, int | Sequence[int]] | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups for `ls.Muon`: first those that take Muon's steps, and then those that take AdamW's.

    Muon gets the hidden matrices, the convolutions and stacks of experts. AdamW gets all vectors, biases,
    norms, depthwise filters and tables such as `pos_embed`, and whatever `no_muon` picks.

    Args:
        model: The model, before or after it is wrapped or sharded.
        adamw: Options for the AdamW groups, such as `{"lr_scale": 0.15, "betas": (0.9, 0.95)}`.
        no_muon: What else goes to AdamW, as a filter of the form that `param_groups` takes.
        no_decay: What gets `weight_decay=0`, in the same form.
        row_blocks: For patterns of names, the option `row_blocks`, as in `{"*.qkv.weight": 3}`.

    Example:
        >>> import torch, longstride as ls
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> [(group.get("rule"), group["param_names"]) for group in ls.muon_groups(model)]
        [(None, ['0.weight']), ('adamw', ['1.weight']), ('adamw', ['0.bias', '1.bias'])]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes a torch.nn.Module, not {type(model).__name__}.")
    for argument, value in (("adamw", adamw), ("row_blocks", row_blocks)):
        if not isinstance(value, Mapping | None):
            raise TypeError(f"{argument} must be a dict, not {value!r}.")
    if taken := {"params", "param_names", "rule"} & set(adamw or ()):
        raise ValueError(f"adamw takes AdamW's options, and cannot set {min(taken)!r}.")
    if lazy := [name for name, param in model.named_parameters() if is_lazy(param)]:
        raise ValueError(f"{lazy[0]} has no shape yet. Run the model once before calling muon_groups.")

    declared = declared_undecayed(model)
    undecayed = select(model, no_decay, "no_decay") | declared
    excluded = select(model, no_muon, "no_muon") | select(model, ("bias", "norm"), "") | declared
    owners = {id(param): module for module, param in _owned(model)}
    blocks = {
        key: given
        for pattern, given in (row_blocks or {}).items()
        for key in select(model, pattern, "row_blocks")
    }
    groups: dict[tuple[bool, bool, str], dict[str, Any]] = {}
    for name, param in model.named_parameters():
        owner = owners[id(param)]
        options = None if id(param) in excluded else _as_matrices(owner, name, param)
        if options is not None and id(param) in blocks:
            if type(owner).__name__ == "Conv1D":
                raise ValueError(
                    f"row_blocks cannot split {name}: transformers' Conv1D has its outputs as columns."
                )
            options["row_blocks"] = blocks[id(param)]
        key = (options is None, id(param) in undecayed, repr(options))
        options = {"rule": "adamw", **(adamw or {})} if options is None else options
        exemption = {"weight_decay": 0.0} if id(param) in undecayed else {}
        group = groups.setdefault(key, {"params": [], "param_names": [], **options, **exemption})
        group["params"].append(param)
        group["param_names"].append(name)
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def _owned(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Each parameter with its layer, also where a parametrization such as `weight_norm` holds it for the layer."""
    for layer in module.modules():
        if not isinstance(layer, ParametrizationList):
            holders = [layer, *getattr(layer, "parametrizations", {}).values()]
            yield from ((layer, param) for holder in holders for param in holder.parameters(recurse=False))


def _as_matrices(owner: nn.Module, name: str, param: nn.Parameter) -> dict[str, Any] | None:
    """The options under which Muon takes a parameter, or None if it is no matrix."""
    if param.ndim < 2 or param.size(0) == 1 or param.numel() == param.size(0):
        return None
    if isinstance(owner, CONVOLUTIONS):
        return None if owner.groups > 1 and owner.groups == owner.in_channels else {"flatten": True}
    if 1 in param.shape[:3] or _TABLE_WORDS.intersection(name.rpartition(".")[2].lower().split("_")):
        return None
    return {} if param.ndim == 2 else {"flatten": param.ndim > 3}
