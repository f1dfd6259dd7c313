"""Decides which of a model's parameters Muon takes. Stored pickles name this module."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from longstride._structure.groups import single_group, split
from longstride._structure.marks import declared_undecayed
from longstride._structure.selection import Filter, select
from longstride.integrations.deepspeed import whole_shapes
from longstride.optim.layouts import matrix_layouts
from longstride.optim.reference import with_widenings


def muon_groups(
    model: nn.Module,
    *,
    adamw: Mapping[str, Any] | None = None,
    no_muon: Filter = ("embedding", "output"),
    no_decay: Filter = ("bias", "norm"),
    row_blocks: Mapping[str, int | Sequence[int]] | None = None,
    reference_model: nn.Module | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups for `ls.Muon`: first the groups that take Muon's steps, and then AdamW's groups.

    Muon gets the hidden matrices, the convolutions and stacks of experts. AdamW gets all vectors, biases,
    norms, depthwise filters, tables such as `pos_embed` and `A_log`, what the model exempts from weight decay,
    and whatever `no_muon` picks. A group whose layers store their outputs as columns has `"transposed": True`.

    Args:
        model: The model, before or after it is wrapped or sharded. For a stage of a pipeline, make the
            `PipelineStage` first, which shows whether the stage has the model's head.
        adamw: Options for the AdamW groups, such as `{"lr_scale": 0.15, "betas": (0.9, 0.95)}`. With a
            `"rule"`, such as "nadam", these groups follow that rule in place of AdamW.
        no_muon: What else goes to AdamW, as a filter of the form that `param_groups` takes.
        no_decay: What gets `weight_decay=0`, in the same form.
        row_blocks: For patterns of names, the option `row_blocks`, as in `{"*.qkv.weight": 3}`.
        reference_model: The narrower model on which the settings were tuned, as in `param_groups`.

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
    if taken := {"params", "param_names"} & set(adamw or ()):
        raise ValueError(f"adamw takes AdamW's options, and cannot set {min(taken)!r}.")
    if lazy := [name for name, param in model.named_parameters() if is_lazy(param)]:
        raise ValueError(f"{lazy[0]} has no shape yet. Run the model once before calling muon_groups.")

    with whole_shapes(model.parameters()):
        declared = declared_undecayed(model)
        undecayed = select(model, no_decay, "no_decay") | declared
        excluded = select(model, no_muon, "no_muon") | select(model, ("bias", "norm"), "") | declared
        layouts = {param: layout for param, layout in matrix_layouts(model).items() if param not in excluded}
        for pattern, blocks in (row_blocks or {}).items():
            if not (matched := select(model, pattern, "row_blocks") & layouts.keys()):
                raise ValueError(
                    f"The pattern {pattern!r} in row_blocks matches only parameters that go to AdamW."
                )
            layouts |= {param: layouts[param] | {"row_blocks": blocks} for param in matched}
    to_adamw = {"rule": "adamw", **(adamw or {})}
    groups = split(single_group(model), {param: layouts.get(param, to_adamw) for param in model.parameters()})
    groups = split(groups, {param: {"weight_decay": 0.0} for param in undecayed})
    groups.sort(key=lambda group: ("rule" in group, group["params"][0] in undecayed))
    return with_widenings(groups, model, reference_model)
