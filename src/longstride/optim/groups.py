"""Splits a model's parameters into the groups that large-batch recipes use. Stored pickles name this module."""

from typing import Any

from torch import nn

from longstride._structure.groups import single_group, split, with_layer_decay
from longstride._structure.marks import declared_undecayed
from longstride._structure.selection import Filter, select
from longstride._structure.stages import is_only_stages
from longstride._values import as_number
from longstride.integrations.deepspeed import whole_shapes
from longstride.optim.reference import with_widenings


def param_groups(
    model: nn.Module,
    *,
    no_decay: Filter = ("bias", "norm"),
    no_adapt: Filter = ("bias", "norm"),
    layer_decay: float | None = None,
    reference_model: nn.Module | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups that exempt some tensors from weight decay and from the trust ratio.

    The groups keep the parameters' names, so `optimizer.stats()` and error messages use them. A tied weight
    appears once. What the model itself exempts gets no decay either: a parameter with `_no_weight_decay = True`,
    and the names that a module's `no_weight_decay()` or `no_weight_decay_keywords()` returns.

    Args:
        model: The model, before or after it is wrapped or sharded. FSDP2 replaces the parameters, and so
            drops the marks on them: name those parameters in `no_decay`.
        no_decay: What gets `weight_decay=0`. Either kinds ("bias", "norm", "embedding", "output") and
            patterns for full names ("*.pos_embed"), or a function of a parameter's name and the parameter.
            A pattern that matches no parameter is refused.
        no_adapt: What gets `adapt=False`, in the same form. Optimizers without a trust ratio ignore it.
        layer_decay: For fine-tuning. The head gets the whole learning rate, and each earlier block gets this share
            of the next block's. Our optimizers apply that to a number or to a schedule. With another library's
            optimizer, use `ls.Scheduler` or a scheduler of timm, which read the groups' `lr_scale`.
        reference_model: The same model at another width, on which the learning rate and the weight decay were tuned.
            Only its shapes are read, so it may be on the meta device. The optimizer scales both settings for each
            layer by the rule that suits it. That needs one of our optimizers, or a class from `ls.optimizer`.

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
    if decay is not None and is_only_stages(model):
        raise ValueError(
            "layer_decay counts the blocks up to the head, but this model is only a part of a pipeline. Make the "
            "groups from the whole model, and keep the parameters of this rank's stages."
        )
    with whole_shapes(model.parameters()):
        undecayed = select(model, no_decay, "no_decay") | declared_undecayed(model)
        groups = split(single_group(model), {param: {"weight_decay": 0.0} for param in undecayed})
        groups = split(groups, {param: {"adapt": False} for param in select(model, no_adapt, "no_adapt")})
        groups.sort(key=lambda group: ("weight_decay" in group, "adapt" in group))
        groups = groups if decay is None else with_layer_decay(groups, model, decay)
    return with_widenings(groups, model, reference_model)
