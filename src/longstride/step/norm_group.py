"""What the stages of a pipeline must agree on in a step: the gradients' norm, and whether to skip the step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.backends.control import Signals
from longstride.rule.maths import scalar_dtype
from longstride.step.plan import StepPlan

_SQUARES, _OVERFLOWS, _BUSY = range(3)


class NormGroup:
    """Serves one step, in which every rank of `group` makes exactly one all-reduce. `group` may be None."""

    def __init__(self, group: Any, plan: StepPlan) -> None:
        self._group, self._plan = group, plan
        self._totals: Tensor | None = None

    def are_all_idle(self) -> bool:
        """Call this on a rank whose step looks like a checkpoint's dummy step, with no gradient but zeros.

        A real step can look the same. At the start of a warm-up the learning rate is zero, and a head whose weights
        start at zero gives the earlier stages gradients of zero.
        """
        if self._group is None:
            return True
        self._totals = self._all_reduce(self._zeros())
        return not self._totals[_BUSY]

    def completed(self, signals: Signals, *, clips: bool) -> Signals:
        """The signals with the gradients' squares if the step `clips`, and with all the ranks' overflows."""
        if self._group is None:
            return signals._replace(grad_squares=self._plan.grad_squares()) if clips else signals
        if (totals := self._totals) is None:
            own = self._zeros()
            own[_BUSY].fill_(1)
            if clips:
                own[_SQUARES] = self._plan.grad_squares().sum()
            if signals.found_inf is not None:
                own[_OVERFLOWS] = signals.found_inf.sum()
            totals = self._all_reduce(own)
        found_inf = None if signals.found_inf is None else totals[_OVERFLOWS].float()
        return Signals(found_inf, signals.grad_scale, totals[_SQUARES, None] if clips else None)

    def _zeros(self) -> Tensor:
        device = self._plan.workspaces[0].device
        return torch.zeros(3, dtype=scalar_dtype(device), device=device)

    def _all_reduce(self, own: Tensor) -> Tensor:
        """NCCL takes no tensor on the CPU, where offloaded weights are stepped."""
        is_served = own.device.type in dist.get_backend_config(self._group)
        sent = own if is_served else own.to(torch.accelerator.current_accelerator())
        dist.all_reduce(sent, group=self._group)
        return sent.to(own.device)
