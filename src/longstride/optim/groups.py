"""Splits a model's parameters into the groups that large-batch recipes use."""

import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from longstride._messages import unknown

Filter = str | Iterable[str] | Callable[[str, nn.Parameter], bool] | None


def _is_bias(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    return name == "bias" or ("bias" in name.split("_") and param.ndim <= 1)


def _is_norm(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    # By class name, because model libraries define their own: LlamaRMSNorm, LayerNorm2d, BatchNormAct2d.
    is_leaf_or_vector = param.ndim <= 1 or not any(module.children())
    names = [cls.__name__ for cls in type(module).__mro__]
    is_linear = isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Embedding)
    return is_leaf_or_vector and not is_linear and any("Norm" in name.replace("Normal", "") for name in names)


def _is_embedding(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


_KINDS = {"bias": _is_bias, "norm": _is_norm, "embedding": _is_embedding}


def param_groups(
    model: nn.Module, *, no_decay: Filter = ("bias", "norm"), no_adapt: Filter = ("bias", "norm")
) -> list[dict[str, Any]]:
    """Parameter groups that exempt some tensors from weight decay and from the trust ratio.

    The groups keep the parameters' names, so `optimizer.stats()` and error messages use them. A tied weight
    appears once. The names that a module's `no_weight_decay()` method returns get no decay either.

    Args:
        model: The model, before or after it is wrapped or sharded.
        no_decay: What gets `weight_decay=0`. Either kinds ("bias", "norm", "embedding") and patterns for full
            names ("*.pos_embed"), or a function of a parameter's name and the parameter.
        no_adapt: What gets `adapt=False`, in the same form. Optimizers without a trust ratio ignore it.

    Example:
        >>> import torch, longstride as ls
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        >>> [(group["param_names"], group.get("weight_decay")) for group in ls.param_groups(model)]
        [(['0.weight'], None), (['0.bias', '1.weight', '1.bias'], 0.0)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes a torch.nn.Module, not {type(model).__name__}.")
    undecayed = _select(model, no_decay, "no_decay") | _declared_undecayed(model)
    unadapted = _select(model, no_adapt, "no_adapt")
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, param in model.named_parameters():
        key = (id(param) in undecayed, id(param) in unadapted)
        exemptions = ({"weight_decay": 0.0} if key[0] else {}) | ({"adapt": False} if key[1] else {})
        group = groups.setdefault(key, {"params": [], "param_names": [], **exemptions})
        group["params"].append(param)
        group["param_names"].append(name)
    return [groups[key] for key in sorted(groups)]


def _select(model: nn.Module, wanted: Filter, argument: str) -> set[int]:
    """The ids of the parameters that a filter picks."""
    if callable(wanted):
        return {id(param) for name, param in model.named_parameters() if wanted(name, param)}
    chosen: set[int] = set()
    for item in [wanted] if isinstance(wanted, str) else wanted or ():
        if not isinstance(item, str):
            raise TypeError(
                f"{argument} must hold kinds and name patterns, or be a function, not hold {item!r}."
            )
        if item in _KINDS:
            owned = (
                (module, *pair)
                for module in model.modules()
                for pair in module.named_parameters(recurse=False)
            )
            chosen |= {id(param) for module, name, param in owned if _KINDS[item](module, name, param)}
        elif matched := _matching(model, item):
            chosen |= matched
        elif any(sign in item for sign in "*?["):
            warnings.warn(f"The pattern {item!r} in {argument} matches no parameter.", stacklevel=3)
        else:
            raise ValueError(
                unknown(f"kind or parameter in {argument}", item, [*_KINDS, *dict(model.named_parameters())])
            )
    return chosen


def _matching(model: nn.Module, pattern: str) -> set[int]:
    """A pattern may leave out leading modules, so that it holds when DDP or `torch.compile` adds one."""
    named = model.named_parameters(remove_duplicate=False)
    return {
        id(param) for name, param in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    }


def _declared_undecayed(model: nn.Module) -> set[int]:
    chosen = set()
    for module in model.modules():
        if callable(declare := getattr(module, "no_weight_decay", None)):
            patterns = list(declare())
            for name, param in module.named_parameters(remove_duplicate=False):
                if any(fnmatchcase(name, pattern) for pattern in patterns):
                    chosen.add(id(param))
    return chosen
