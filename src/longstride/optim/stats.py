"""Works out `optimizer.stats()` from the totals that the last step left behind. Stored pickles name this module."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from longstride.backends.interpreter import PerTensor
from longstride.step.gather import StepTensors


class Stats(NamedTuple):
    """What one step measured of one tensor; None for what it did not measure."""

    weight_norm: float | None = None
    update_norm: float | None = None
    trust_ratio: float | None = None


def collect(
    keys: Sequence[str | int], last: tuple[StepTensors, list[bool]] | None, state: Mapping[Any, Any]
) -> dict[str | int, Stats]:
    result = dict.fromkeys(keys, Stats())
    if last is None:
        return result
    tensors, had_gradient = last
    for bucket in (each for each in tensors.plan.buckets if each.passes.stats.stores):
        states = [state.get(tensors.params[entry.position], {}) for entry in bucket.entries]
        values = PerTensor(bucket).values(bucket.passes.stats, states)
        measured = {name: values[position].tolist() for name, position in bucket.passes.stats.stores}
        for row, entry in enumerate(bucket.entries):
            if had_gradient[entry.position]:
                result[tensors.keys[entry.position]] = Stats(
                    **{name: each[row] for name, each in measured.items()}
                )
    return result
