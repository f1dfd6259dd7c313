"""Checks a new parameter group and fills it in, without touching the caller's dict or the optimizer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from longstride.optim import checkpoint, options
from longstride.optim.clock import scheduled_rate
from longstride.optim.options import Catalog
from longstride.optim.settings import Group


def resolved(given: Any, catalog: Catalog, defaults: Group, others: Sequence[Group], backend: str) -> Group:
    """`given`, with every option checked and filled in. Its `lr` is left to `first_rate`."""
    if not isinstance(given, dict):
        raise TypeError(f"A parameter group must be a dict, not {type(given).__name__}.")
    if "params" not in given:
        raise ValueError(f"A parameter group needs the key 'params', but has only {list(given)}.")
    catalog.refuse_misnamed(given)
    whole = {name: (others[0] if others else defaults)[name] for name in ("dialect", "max_grad_norm")}
    for name, value in (whole | {"backend": backend}).items():
        if given.get(name, value) != value:
            raise ValueError(
                f"{name} belongs to the whole optimizer: a group cannot set it to {given[name]!r}."
            )
    group = defaults | given | whole | checkpoint.identity(catalog)
    group.pop("backend", None)
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: autograd cannot see into a fused step.")
    group |= {name: options.stored(name, group[name]) for name in group.keys() & {*catalog.off, "lr_scale"}}
    # torch has its own checks for these two.
    if not isinstance(group["params"], Tensor | set):
        group["params"] = list(group["params"])
        tensors = [param[1] if isinstance(param, tuple) else param for param in group["params"]]
        if len(set(map(id, tensors))) < len(tensors):
            raise ValueError("A parameter is in this group twice. List a tied weight once.")
    return group


def first_rate(lr: Any, update: int, group: Group, others: Sequence[Group]) -> float | Tensor:
    """What a group that joins at `update` holds as its `lr`."""
    if callable(lr):
        return scheduled_rate(lr, update, group)
    if isinstance(lr, Tensor) and any(lr is other["lr"] for other in others):
        # Shared, one group's scheduler would overwrite the other's rate.
        lr = lr.clone()
    return options.stored("lr", lr)
