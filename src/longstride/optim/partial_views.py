"""Refuses a step that would be wrong because another stack shows the optimizer only a part of the model."""

from collections.abc import Sequence

from longstride import _torch
from longstride.integrations.deepspeed import Call
from longstride.rule.contract import Group
from longstride.step.learning_rates import Schedule
from longstride.step.settings import Settings


def check_zero_redundancy(max_grad_norm: float | None) -> None:
    """Call this from the optimizer's constructor."""
    if max_grad_norm is not None and _torch.built_by_zero_redundancy():
        raise ValueError(
            "Under ZeroRedundancyOptimizer each rank steps only its share of the tensors, so max_grad_norm "
            f"(here {max_grad_norm}) would clip by a part of the norm. Pass max_grad_norm=None, "
            "and call ls.ops.clip_grad_norm_ on the model's parameters before the step."
        )


def check_deepspeed(call: Call, settings: Settings, schedules: Sequence[Schedule | None]) -> None:
    for rule, formula in zip(settings.rules, settings.formulas, strict=True) if call.is_flat else ():
        if formula.needs_whole_tensors:
            raise ValueError(
                f"{rule.label} needs whole tensors, but DeepSpeed's ZeRO gives it flat shards that have lost the "
                "tensors' boundaries. Use ZeRO's stage 0, or shard with torch.distributed.fsdp.fully_shard (FSDP2)."
            )
    if call.is_flat and (limit := settings.max_grad_norm) is not None:
        raise ValueError(
            f"DeepSpeed's ZeRO gives each step only a part of the gradients, so max_grad_norm (here {limit}) would "
            "see a part of the norm. Pass max_grad_norm=None, and set gradient_clipping in DeepSpeed's config."
        )
    if call.is_partial and any(schedule is not None for schedule in schedules):
        raise ValueError(
            "DeepSpeed's ZeRO, in stage 3, calls step several times for each update, so a schedule given as lr "
            "would advance too fast. Give the optimizer a number as lr, and pass "
            "ls.Scheduler(optimizer, schedule) to DeepSpeed as lr_scheduler."
        )


def check_pipeline(groups: Sequence[Group]) -> None:
    """For an optimizer that clips. This searches all of Python's objects, so call it once."""
    staged = {id(param) for module in _torch.pipeline_stage_modules() for param in module.parameters()}
    if any(id(param) in staged for group in groups for param in group["params"]):
        raise ValueError(
            f"These parameters are one stage of a pipeline, so max_grad_norm (here {groups[0]['max_grad_norm']}) "
            "would clip by a part of the norm. Pass max_grad_norm=None, and before the step clip by the norm of "
            "all the stages' gradients, with torch.nn.utils.clip_grads_with_norm_."
        )
