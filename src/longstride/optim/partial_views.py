"""Refuses a step that would be wrong because another stack shows the optimizer only a part of the model."""

from collections.abc import Sequence
from typing import Any

from longstride import _torch
from longstride._structure import stages
from longstride.integrations import deepspeed
from longstride.rule.contract import Group


def check_zero_redundancy(max_grad_norm: float | None) -> None:
    """Call this from the optimizer's constructor."""
    if max_grad_norm is not None and _torch.built_by_zero_redundancy():
        raise ValueError(
            "Under ZeroRedundancyOptimizer each rank steps only its share of the tensors, so max_grad_norm "
            f"(here {max_grad_norm}) would clip by a part of the norm. Pass max_grad_norm=None, "
            "and call ls.ops.clip_grad_norm_ on the model's parameters before the step."
        )


def check_pipeline(groups: Sequence[Group], clips: bool, norm_group: Any) -> None:
    """This may search all of Python's objects, so call it once."""
    params = {param for group in groups for param in group["params"]}
    stages.refuse_mistaken_heads(params)
    if not clips:
        return
    trained = [
        stage for stage in _torch.pipeline_stages() if any(p.requires_grad for p in stage.submod.parameters())
    ]
    own = [stage for stage in trained if not params.isdisjoint(stage.submod.parameters())]
    if norm_group is None and (own or deepspeed.is_in_pipeline()):
        raise ValueError(
            f"These parameters are one stage of a pipeline, so max_grad_norm (here {groups[0]['max_grad_norm']}) "
            "would clip by a part of the norm. Pass the process group of the pipeline's stages as norm_group."
        )
    siblings = {stage.stage_index for stage in trained if own and stage.num_stages == own[0].num_stages}
    if others := siblings - {stage.stage_index for stage in own}:
        raise ValueError(
            f"This rank also runs stage {min(others)} of the pipeline, whose gradients max_grad_norm would leave out. "
            "Give the parameters of all of a rank's stages to one optimizer."
        )
