"""Plans for callers that keep no object between calls: each thread reuses its most recent plans."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from longstride.backends import memory
from longstride.backends.protocol import Entry
from longstride.backends.selection import BackendSelector
from longstride.rule.contract import Options, Rule
from longstride.step import graphs
from longstride.step.plan import StepPlan
from longstride.step.settings import Setup, settings_of

_PLANS_KEPT = 8
_recent = threading.local()
_selector = cache(BackendSelector)


class _CachedPlan(NamedTuple):
    key: Any
    plan: StepPlan
    streams: list[Any]

    def serves(self, tensors: list[Tensor]) -> bool:
        """Calls on two streams may run at once, so each stream needs its own plan. A capture cannot build a plan."""
        is_capturing = any(memory.is_capturing(workspace.device) for workspace in self.plan.workspaces)
        return (is_capturing or _streams(self.plan) == self.streams) and self.plan.bind(tensors)


@contextmanager
def planned(
    rule: Rule,
    options: Options,
    by_name: Mapping[str, Sequence[Tensor]],
    backend: str,
    *,
    group_each: bool = False,
) -> Iterator[StepPlan]:
    """A plan that is bound to the tensors, with the coefficients of a group with these `options` on its devices.

    With `group_each`, every entry is a group of its own, so that it can have its own learning rate.
    """
    tensors = [tensor for some in by_name.values() for tensor in some]
    count = len(tensors) // len(by_name)
    groups = count if group_each else 1
    settings = settings_of([rule], [rule.defaults() | dict(options)])
    settings = settings._replace(
        formulas=[*settings.formulas] * groups, table=settings.table.repeat(groups, axis=0)
    )
    key = (settings.kernel_key, backend, count, list(by_name))
    plans: list[_CachedPlan] = vars(_recent).setdefault("plans", [])
    kept = next((each for each in plans if each.key == key and each.serves(tensors)), None)
    if kept is None:
        graphs.refuse_new_plan(tensors)
        entries = []
        for index in range(count):
            slots = {name: place * count + index for place, name in enumerate(by_name)}
            entries.append(Entry(f"tensor {index}", index, index if group_each else 0, slots))
        plan = StepPlan(settings, entries, tensors, count, Setup(_selector(backend)))
        kept = _CachedPlan(key, plan, _streams(plan))
    plans[:] = [kept, *(other for other in plans if other is not kept)][:_PLANS_KEPT]
    try:
        for workspace in kept.plan.workspaces:
            workspace.write_coefficients(settings.table)
            if memory.is_capturing(workspace.device):
                graphs.record_upload(kept.plan, workspace)
            else:
                workspace.send()
        yield kept.plan
    finally:
        kept.plan.release()


def _streams(plan: StepPlan) -> list[Any]:
    return [memory.current_stream(workspace.device) for workspace in plan.workspaces]
