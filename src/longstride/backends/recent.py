"""Plans for callers that keep no object between calls: each thread reuses its most recent ones."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.backends import upload
from longstride.backends.batch import Entry
from longstride.backends.choice import Chooser
from longstride.backends.plan import Plan
from longstride.backends.rule import Coefficients, Rule

_PLANS_KEPT = 8
_recent = threading.local()
_chooser = cache(Chooser)


class _Kept(NamedTuple):
    key: Any
    plan: Plan
    streams: list[Any]

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        """Calls on two streams may run at once, so each has buffers of its own. A capture can make none."""
        devices = self.plan.devices
        is_free = upload.current_streams(devices) == self.streams or any(map(upload.is_capturing, devices))
        return is_free and self.plan.bind(tensors)


@contextmanager
def planned(
    rule: Rule,
    coefficients: Coefficients,
    columns: Mapping[str, Sequence[Tensor]],
    backend: str,
    *,
    group_each: bool = False,
) -> Iterator[tuple[Plan, dict[torch.device, Tensor]]]:
    """A plan that is bound to the tensors, and one row of coefficients on each of its devices.

    With `group_each`, every entry is a group of its own, so that it can have its own rate.
    """
    tensors = [tensor for column in columns.values() for tensor in column]
    count = len(tensors) // len(columns)
    key = (
        rule,
        backend,
        count,
        list(columns),
        [value for value in coefficients.values() if isinstance(value, bool)],
    )
    plans: list[_Kept] = vars(_recent).setdefault("plans", [])
    kept = next((each for each in plans if each.key == key and each.serves(tensors)), None)
    if kept is None:
        entries = [
            Entry(
                f"tensor {index}",
                index * group_each,
                {name: place * count + index for place, name in enumerate(columns)},
            )
            for index in range(count)
        ]
        plan = Plan(rule, [coefficients] * count, entries, tensors, _chooser(backend))
        kept = _Kept(key, plan, upload.current_streams(plan.devices))
    plans[:] = [kept, *(other for other in plans if other is not kept)][:_PLANS_KEPT]
    plan = kept.plan
    try:
        if any(map(upload.is_capturing, plan.devices)):
            upload.hold_for_graph(plan)
        yield plan, plan.send(np.array([list(coefficients.values())], dtype=np.float64))
    finally:
        plan.release()
