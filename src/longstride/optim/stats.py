"""Works out `optimizer.stats()` from the sums that the last step left behind."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.backends.passes import RATES
from longstride.backends.rule import Coefficients, Rule
from longstride.optim.roster import Roster


class Stats(NamedTuple):
    """What one step measured of one tensor; None for what it did not measure."""

    weight_norm: float | None = None
    update_norm: float | None = None
    trust_ratio: float | None = None


class LastStep(NamedTuple):
    roster: Roster
    coefficients: Sequence[Coefficients]
    control: Tensor


def collect(rule: Rule, keys: Sequence[str | int], last: LastStep | None) -> dict[str | int, Stats]:
    result = dict.fromkeys(keys, Stats())
    if last is None or rule.trust is None:
        return result
    rates = last.control[RATES:].tolist()
    for batch in last.roster.plan.batches:
        for entry, sums in zip(batch.entries, batch.sums.cpu().to(torch.float64), strict=True):
            c = SimpleNamespace(**last.coefficients[entry.group], lr=rates[entry.group])
            ratio, *_ = rule.trust(*sums, c)
            weight_norm, update_norm = sums.sqrt().tolist()
            result[last.roster.keys[entry.slots["weight"]]] = Stats(weight_norm, update_norm, float(ratio))
    return result
