"""An optimizer's updates under DeepSpeed's ZeRO, which calls `step` once for each flat partition."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from longstride.backends.control import Signals
from longstride.integrations import deepspeed
from longstride.step.partitions import PartitionStepper
from longstride.step.settings import Settings
from longstride.step.stepper import Stepper


class ZeroSteps:
    """All the calls of one update take that update's learning rates, and the last call counts the update.

    Attributes:
        steppers: One for each partition. It is empty until ZeRO has called `step`.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._setup, self._groups = stepper.setup, stepper.groups
        self.steppers: list[PartitionStepper] = []

    def step(
        self, call: deepspeed.Call, state: MutableMapping[Tensor, Any], settings: Settings, signals: Signals
    ) -> None:
        if (limit := settings.max_grad_norm) is not None:
            raise ValueError(
                f"DeepSpeed's ZeRO gives each step only a part of the gradients, so max_grad_norm (here {limit}) would "
                "see a part of the norm. Pass max_grad_norm=None, and set gradient_clipping in DeepSpeed's config."
            )
        if is_new := not call.has([each.partition for each in self.steppers]):
            partitions = deepspeed.partitions_of(call)
            self.steppers = [PartitionStepper(each, settings, self._setup) for each in partitions]
        # Every partition is checked before the first partition changes.
        for each in self.steppers if is_new or call.begins_update else ():
            _check(each, state.get(each.partition.flat, {}), settings)
        lrs = self._groups.lrs(None)
        for each in (self.steppers[index] for index in call.stepped):
            each.step(state, settings, lrs[each.partition.group], signals)
        if call.ends_update:
            self._groups.count(skipped=bool(signals.found_inf))


def _check(stepper: PartitionStepper, state: Mapping[str, Any], settings: Settings) -> None:
    group, obstacle = stepper.partition.group, stepper.partition.obstacle
    name, formula = settings.rules[group].label, settings.formulas[group]
    if stepper.needs_pieces(state, settings):
        if obstacle is not None:
            raise ValueError(f"{name} needs whole tensors, and cannot run here. {obstacle}")
        if settings.state_dtypes[group] == "int8":
            raise ValueError(
                f"{name} cannot keep 8-bit state under ZeRO, because the tensors' boundaries would cut through the "
                'blocks that share a scale. Pass state_dtype="bfloat16" or "float32", or shard with FSDP2.'
            )
    is_resumed = stepper.stepper.last is None and state.keys() == deepspeed.UNIVERSAL_STATE
    if is_resumed and (lost := formula.state.keys() - state.keys()):
        raise ValueError(
            f"The state of {name} lacks {sorted(lost)}. A universal checkpoint keeps only exp_avg, exp_avg_sq and "
            "step. Resume from DeepSpeed's own checkpoint, on the same number of ranks."
        )
