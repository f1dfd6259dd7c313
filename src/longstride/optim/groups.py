"""Splits a model's parameters into the groups that large-batch recipes use."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from longstride._messages import unknown
from longstride._values import as_number
from longstride.optim.depth import with_layer_decay

Filter = str | Iterable[str] | Callable[[str, nn.Parameter], bool] | None

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_OUTPUT_NAMES = ("lm_head", "head", "classifier", "score")


def _is_bias(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    return _is_plain_bias(name, param) or _is_other_bias(name, param)


def _is_plain_bias(name: str, param: nn.Parameter) -> bool:
    return name == "bias" or ("bias" in name.split("_") and param.ndim <= 1)


def _is_other_bias(name: str, param: nn.Parameter) -> bool:
    """Whether this is a bias such as experts' stacked `down_proj_bias`, or attention's padded `bias_k`.

    A matrix called `bias_table` or `bias_proj` is a weight.
    """
    words = name.split("_")
    if _is_plain_bias(name, param):
        return False
    return bool(re.fullmatch(r"bias(es)?\d*", words[-1])) or (
        "bias" in words and param.numel() in param.shape
    )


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
    model: nn.Module,
    *,
    no_decay: Filter = ("bias", "norm"),
    no_adapt: Filter = ("bias", "norm"),
    layer_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups that exempt some tensors from weight decay and from the trust ratio.

    The groups keep the parameters' names, so `optimizer.stats()` and error messages use them. A tied weight
    appears once. The names that a module's `no_weight_decay()` method returns get no decay either.

    Args:
        model: The model, before or after it is wrapped or sharded.
        no_decay: What gets `weight_decay=0`. Either kinds ("bias", "norm", "embedding", "output") and
            patterns for full names ("*.pos_embed"), or a function of a parameter's name and the parameter.
        no_adapt: What gets `adapt=False`, in the same form. Optimizers without a trust ratio ignore it.
        layer_decay: For fine-tuning. The head gets the whole rate, and each earlier block this share of the
            next one's. Our optimizers apply that to a number or a schedule. With another library's, drive the
            rate with `ls.Scheduler` or a scheduler of timm, which read the groups' `lr_scale`.

    Example:
        >>> import torch, longstride as ls
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        >>> [(group["param_names"], group.get("weight_decay")) for group in ls.param_groups(model)]
        [(['0.weight'], None), (['0.bias', '1.weight', '1.bias'], 0.0)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes a torch.nn.Module, not {type(model).__name__}.")
    decay = None if isinstance(layer_decay, bool) else as_number(layer_decay)
    if layer_decay is not None and not (decay is not None and 0 < decay <= 1):
        raise ValueError(f"layer_decay must be above 0 and at most 1, not {layer_decay!r}.")
    undecayed = select(model, no_decay, "no_decay") | declared_undecayed(model)
    unadapted = select(model, no_adapt, "no_adapt")
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, param in model.named_parameters():
        key = (id(param) in undecayed, id(param) in unadapted)
        exemptions = ({"weight_decay": 0.0} if key[0] else {}) | ({"adapt": False} if key[1] else {})
        group = groups.setdefault(key, {"params": [], "param_names": [], **exemptions})
        group["params"].append(param)
        group["param_names"].append(name)
    ordered = [groups[key] for key in sorted(groups)]
    return ordered if decay is None else with_layer_decay(ordered, model, decay)


def regrouped(saved: Sequence[dict[str, Any]], live: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
    """Saved groups, rearranged as the live ones if they differ only in where stacked biases are.

    Release 0.1.0 took such biases for weights, so its states have them in another group. Any other saved
    groups are returned as they are.
    """
    if not all(len(group.get("param_names", ())) == len(group["params"]) for group in (*saved, *live)):
        return saved
    if [len(group["params"]) for group in saved] == [len(group["params"]) for group in live]:
        return saved
    places = {
        name: (group, index)
        for group in saved
        for name, index in zip(group.get("param_names", ()), group["params"], strict=True)
    }
    if places.keys() != {name for group in live for name in group.get("param_names", ())}:
        return saved

    result, firsts = [], []
    for group in live:
        names = group.get("param_names", [])
        named = zip(names, group["params"], strict=True)
        staying = [name for name, param in named if not _is_other_bias(name.rpartition(".")[2], param)]
        if not names or len({id(places[name][0]) for name in staying}) > 1:
            return saved
        firsts += staying[:1]
        source = places[(staying or names)[0]][0]
        # A group of nothing but biases may have had no counterpart, so its exemptions are the live ones.
        exemptions = {} if staying else {key: group[key] for key in ("weight_decay", "adapt") if key in group}
        result.append(
            source | exemptions | {"params": [places[name][1] for name in names], "param_names": names}
        )
    sources = [id(places[name][0]) for name in firsts]
    return result if len(set(sources)) == len(sources) else saved


def select(model: nn.Module, wanted: Filter, argument: str) -> set[int]:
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
        elif item == "output":
            chosen |= {id(param) for layer in _output_layers(model) for param in layer.parameters()}
        elif any(sign in item for sign in "*?["):
            warnings.warn(f"The pattern {item!r} in {argument} matches no parameter.", stacklevel=3)
        else:
            choices = [*_KINDS, "output", *dict(model.named_parameters())]
            raise ValueError(unknown(f"kind or parameter in {argument}", item, choices))
    return chosen


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """What transformers or timm says they are, or else the last layer of each head, or else of the model."""

    def last_layer(module: nn.Module) -> list[nn.Module]:
        layers: list[nn.Module] = [
            each for each in module.modules() if isinstance(each, (nn.Linear, *CONVOLUTIONS))
        ]
        return layers[-1:]

    for module in model.modules():
        for method in ("get_output_embeddings", "get_classifier"):
            if callable(getattr(module, method, None)) and (found := getattr(module, method)()) is not None:
                heads = found if isinstance(found, tuple) else (found,)
                return [layer for head in heads if isinstance(head, nn.Module) for layer in last_layer(head)]
    heads = tuple(
        module for name, module in model.named_modules() if name.rpartition(".")[2] in _OUTPUT_NAMES
    )
    return [layer for head in heads for layer in last_layer(head)] or last_layer(model)


def _matching(model: nn.Module, pattern: str) -> set[int]:
    """A pattern may leave out leading modules, so that it holds when DDP or `torch.compile` adds one."""
    named = model.named_parameters(remove_duplicate=False)
    return {
        id(param) for name, param in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    }


def declared_undecayed(model: nn.Module) -> set[int]:
    chosen = set()
    for module in model.modules():
        if callable(declare := getattr(module, "no_weight_decay", None)):
            patterns = list(declare())
            for name, param in module.named_parameters(remove_duplicate=False):
                if any(fnmatchcase(name, pattern) for pattern in patterns):
                    chosen.add(id(param))
    return chosen
