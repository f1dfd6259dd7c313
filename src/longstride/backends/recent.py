"""Plans for callers that keep no object between calls: each thread reuses its most recent ones."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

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
    plans: list[tuple[Any, Plan]] = vars(_recent).setdefault("plans", [])
    plan = next((plan for known, plan in plans if known == key and plan.bind(tensors)), None)
    if plan is None:
        entries = [
            Entry(
                f"tensor {index}",
                index * group_each,
                {name: place * count + index for place, name in enumerate(columns)},
            )
            for index in range(count)
        ]
        plan = Plan(rule, [coefficients] * count, entries, tensors, _chooser(backend))
    plans[:] = [(key, plan), *(pair for pair in plans if pair[1] is not plan)][:_PLANS_KEPT]
    try:
        if any(map(upload.is_capturing, plan.devices)):
            upload.hold_for_graph(plan)
        yield plan, plan.send(np.array([list(coefficients.values())], dtype=np.float64))
    finally:
        plan.release()
