"""The published rules that carry β₂, the weight decay and the weight average to a run with other updates.

`growth` is the factor by which the run has fewer updates. For equal examples, it is the growth of the batch size.
"""

from longstride._search.ladder import rounded

# Large runs have spiked where the half-life's rule took β₂ lower than this.
_LOWEST_BETA2 = 0.95
# The rule for the decay fails at very large batches. It never makes an update remove more than this share of a weight.
_MOST_DECAYED = 0.1


def average_decay(decay: float, growth: float) -> float:
    """Keep a moving average's half-life, counted in examples (arXiv 2507.07101 and 2307.13813)."""
    return decay if growth == 1 else max(0.001, round(1 - rounded(1 - decay**growth), 12))


def beta2(own: float, growth: float) -> float:
    return max(average_decay(own, growth), min(own, _LOWEST_BETA2)) if own else own


def weight_decay(own: float, own_lr: float, lr: float, growth: float) -> float:
    """Keep the share of the run that the weights remember, for a decoupled decay (arXiv 2505.13738)."""
    decayed = own * own_lr
    return rounded(min(decayed * growth, max(decayed, _MOST_DECAYED)) / lr)
