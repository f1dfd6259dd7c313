"""Estimates of the critical batch size, which `sweep.json` and `advice.json` call the knee.

To reach a given loss, a batch size B needs S_min·(1 + critical / B) updates (McCandlish et al., arXiv 1812.06162).
At the critical batch size, a run takes twice the fewest updates and twice the fewest examples.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from longstride._search.trial import Trial

# The critical batch size grows as a power of the run's examples (arXiv 2410.21676). This is the power that we assume.
_GROWTH, _GROWTH_RANGE = 0.5, (1 / 3, 2 / 3)
# The seed and the coarse ladder of learning rates can put a count of examples off by this factor.
_COUNT_ERROR = 1.25
# There is no estimate if an end of its range is further from it than this factor.
_WIDEST_RANGE = 2.0
# A loss curve is trusted up to this many times the examples of its longest trial.
_REACH = 2.0
# A quarter of the critical batch size takes 25% more examples than the fewest. Four times it takes 25% more updates.
_USEFUL_FACTOR = 4


class CriticalBatch(NamedTuple):
    """An estimate of the critical batch size, with its range."""

    size: float
    low: float
    high: float

    @property
    def useful_sizes(self) -> tuple[int, int]:
        return math.ceil(self.size / _USEFUL_FACTOR), math.ceil(self.size * _USEFUL_FACTOR)


def fit(updates: Mapping[int, float]) -> tuple[float, float]:
    """Return the critical batch size and the fewest updates that best fit the updates which each batch size needed.

    The fit is by least squares on logarithms. Batch sizes that all lie on one side of the critical size cannot locate
    it, so the fit only looks up to a factor of 16 beyond them.
    """
    sizes, needed = np.array(list(updates), dtype=float), np.log(list(updates.values()))
    candidates = np.geomspace(sizes.min() / 16, sizes.max() * 16, 4001)
    fewest = needed - np.log1p(candidates[:, None] / sizes)
    best = fewest.var(axis=1).argmin()
    return float(candidates[best]), float(np.exp(fewest[best].mean()))


def examples_to_reach(loss: float, short: Trial, long: Trial) -> float | None:
    """Interpolate between two trials of one batch size, over log examples. None if `loss` is too far from both."""
    if not long.loss < short.loss:
        return None
    lengthening, position = long.examples / short.examples, (short.loss - loss) / (short.loss - long.loss)
    is_near = 0 <= position <= 1 + math.log(_REACH, lengthening)
    return short.examples * lengthening**position if is_near else None


def extrapolate(examples: Mapping[int, float], own_size: int, run_examples: int) -> CriticalBatch | None:
    """Estimate the critical batch size at the loss that `own_size` reaches in `run_examples`.

    `examples` maps two batch sizes to the examples that each needs for one higher loss. The result is None if the
    estimate is too uncertain.
    """
    (small, small_examples), (large, large_examples) = sorted(examples.items())

    def solve(error: float, growth: float) -> float:
        ratio = large_examples / (small_examples * error)
        if not 1 < ratio < large / small:
            return math.inf
        # A batch size B needs (1 + B / critical) times the fewest examples.
        measured = critical = (large - ratio * small) / (ratio - 1)
        fewest = small_examples * error / (1 + small / measured)
        for _ in range(100):  # The whole run's fewest examples depend on its critical batch size in turn.
            critical = measured * (run_examples / (1 + own_size / critical) / fewest) ** growth
        return critical

    sizes = [solve(_COUNT_ERROR**sign, _GROWTH) for sign in (0, -1, 1)]
    sizes += [solve(1, growth) for growth in _GROWTH_RANGE]
    size, low, high = sizes[0], min(sizes), max(sizes)
    is_narrow = math.isfinite(high) and max(high / size, size / low) <= _WIDEST_RANGE
    return CriticalBatch(size, low, high) if is_narrow else None


def from_noise_scales(trial: Trial) -> float | None:
    """Average the trial's noise scales, each weighted by the progress that its updates made.

    At the noise scale N, an update makes 1 / (1 + N / B) of the progress that an infinite batch would make.
    """
    stretches, size = trial.noise_scales, trial.setting.batch_size
    progress = {each: (each.end - each.first) / (1 + each.value / size) for each in stretches}
    weighted = sum(each.value * weight for each, weight in progress.items())
    return weighted / sum(progress.values()) if stretches else None
