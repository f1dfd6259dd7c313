"""Picks a model's parameters by their kind, by a pattern for their names, or with a function."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from longstride._messages import unknown
from longstride._structure.heads import output_layers
from longstride._structure.layers import embedding_parameters, is_norm, parameters_in
from longstride._structure.stages import refuse_traced

Filter = str | Iterable[str] | Callable[[str, nn.Parameter], bool] | None


def select(model: nn.Module, wanted: Filter, argument: str) -> set[nn.Parameter]:
    """The parameters that a filter picks. `argument` is the filter's name in error messages."""
    if callable(wanted):
        return {param for name, param in model.named_parameters() if wanted(name, param)}
    chosen: set[nn.Parameter] = set()
    for item in [wanted] if isinstance(wanted, str) else wanted or ():
        if not isinstance(item, str):
            raise TypeError(
                f"{argument} must hold kinds and name patterns, or be a function, not hold {item!r}."
            )
        # If the model has a parameter called "output", that word means the parameter and not the kind.
        if item in _KINDS and not (item == "output" and _matching(model, item)):
            if item != "bias":
                refuse_traced(model)
            chosen |= _KINDS[item](model)
        elif matched := _matching(model, item):
            chosen |= matched
        elif any(sign in item for sign in "*?["):
            raise ValueError(
                f"The pattern {item!r} in {argument} matches no parameter. Correct it or remove it."
            )
        else:
            choices = [*_KINDS, *dict(model.named_parameters())]
            raise ValueError(unknown(f"kind or parameter in {argument}", item, choices))
    return chosen


def _matching(model: nn.Module, pattern: str) -> set[nn.Parameter]:
    """A pattern may leave out leading modules, so that it still matches when DDP or `torch.compile` adds a module."""
    named = model.named_parameters(remove_duplicate=False)
    return {param for name, param in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}


def _biases(model: nn.Module) -> set[nn.Parameter]:
    """Experts' stacked `down_proj_bias` and attention's padded `bias_k` count. A matrix `bias_table` does not."""
    found = set()
    for name, param in model.named_parameters(remove_duplicate=False):
        words = name.rpartition(".")[2].split("_")
        if re.fullmatch(r"bias(es)?\d*", words[-1]) or ("bias" in words and _is_vector(param)):
            found.add(param)
    return found


def _is_vector(param: nn.Parameter) -> bool:
    return param.ndim <= 1 or param.numel() in param.shape


def _norms(model: nn.Module) -> set[nn.Parameter]:
    """A matrix counts only in a norm without submodules, because a whole block may have "Norm" in its class name."""
    return {
        param
        for module in filter(is_norm, model.modules())
        for param in module.parameters(recurse=False)
        if param.ndim <= 1 or not any(module.children())
    }


_KINDS: dict[str, Callable[[nn.Module], set[nn.Parameter]]] = {
    "bias": _biases,
    "norm": _norms,
    "embedding": embedding_parameters,
    "output": lambda model: parameters_in(output_layers(model)),
}
