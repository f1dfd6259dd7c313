"""Carries a group's learning rate and weight decay from a reference model to a wider layer.

The aim is that of μP (arXiv 2203.03466): an update changes a layer's output equally at every width. An update is
correlated with the layer's input, so its elements must shrink in proportion to the number of inputs. The share of a
weight that an update decays stays the same.

The learning rate that achieves this depends on the optimizer. So the rule's function is run on small tensors, which
shows how its update grows with the gradient, the weight and the tensor's size.
"""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from longstride.rule.contract import Group, Options, Rule
from longstride.step.lr_scale import LR_SCALE

KEY = "widening"
"""The key of a group's `Widening`, until an optimizer has applied it."""

# The gradient is large and the weight is small, so that no eps and no bound on a trust ratio comes into play.
_PROBE: dict[str, Any] = {"lr": 2**-8, "grad": 2**10, "weight": 2**-6, "count": 8}
_PROBE_FACTOR = 4
# A group's own decay may be so small that rounding would hide its effect.
_PROBE_DECAY = 0.25
# By this update, a rule has usually left any special treatment of its first updates behind.
_LATE_UPDATE = 1000


class Widening(NamedTuple):
    """How a layer compares with the same layer in the reference model.

    Attributes:
        outputs, inputs: The ratios of the outputs and of the inputs.
        std, grad: The ratios of the initial weights' size and of the first gradients' size.
        aspect: The reference layer's outputs, divided by its inputs.
    """

    outputs: float
    inputs: float
    std: float
    grad: float
    aspect: float


class _Placeholder:
    """The `lr` of a marked group. Another library's optimizer would ignore the mark, but fails on this value."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "These groups were made with reference_model, which only longstride's optimizers can apply. Use "
            "ls.AdamW in place of torch.optim.AdamW, for example."
        )

    __float__ = __neg__ = __mul__ = __rmul__ = __truediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        return "<the optimizer's lr, scaled from reference_model by one of longstride's optimizers>"


def with_placeholder(group: Group) -> Group:
    return {"lr": _Placeholder()} | group if KEY in group else group


def without_placeholder(group: Group) -> Group:
    return {key: value for key, value in group.items() if not isinstance(value, _Placeholder)}


def apply(rule: Rule, group: Group) -> None:
    """Replace the mark of a checked and completed group with the scaled options."""
    if not isinstance(widening := group.get(KEY), Widening):
        return
    options = rule.checked(group)
    if (stage := rule.formula(options).matrices) is not None:
        # An orthogonal update has full rank, so the aim is a spectral norm that grows as √(outputs / inputs).
        outputs, inputs, *_, aspect = widening
        growth = stage.spectral_norm(aspect * outputs, inputs) / stage.spectral_norm(aspect, 1)
        lr_factor = math.sqrt(outputs / inputs) / growth
        decay_factor = 1 / lr_factor
    elif options.get("trust_clip") and "trust_coefficient" in options:
        # LARC takes the smaller of two steps: that of SGD, and that of LARS with the trust coefficient as its rate.
        lr_factor, decay_factor = _factors(rule, options | {"adapt": False}, widening)
        group["trust_coefficient"] *= _factors(rule, options | {"trust_clip": False}, widening)[0]
    else:
        lr_factor, decay_factor = _factors(rule, options, widening)
    del group[KEY]
    group[LR_SCALE] = group.get(LR_SCALE, 1.0) * lr_factor
    if options.get("weight_decay"):
        group["weight_decay"] = options["weight_decay"] * decay_factor


def _factors(rule: Rule, options: Options, widening: Widening) -> tuple[float, float]:
    """The factors of the learning rate and of the weight decay."""
    probes = [_PROBE, *(_PROBE | {name: _PROBE_FACTOR * value} for name, value in _PROBE.items())]
    moves, decays = zip(*(_probe(rule, options, **probe) for probe in probes), strict=True)
    if not all(0 < move < math.inf for move in moves) or _powers(moves)[0] != 1:
        raise ValueError(
            f"reference_model has no rule for {rule.name}, whose update is not proportional to its learning rate."
        )
    ratios = widening.grad, widening.std, widening.outputs * widening.inputs
    lr_factor = 1 / widening.inputs / math.prod(map(pow, ratios, _powers(moves)[1:]))
    if not all(0 < decay < math.inf for decay in decays):
        return lr_factor, 1.0
    return lr_factor, 1 / math.prod(map(pow, (lr_factor, *ratios), _powers(decays)))


def _powers(values: tuple[float, ...]) -> list[float]:
    """The power of each of the probe's quantities with which a measured value grows, to the nearest 0.05."""
    return [round(20 * math.log(value / values[0], _PROBE_FACTOR)) / 20 for value in values[1:]]


def _probe(
    rule: Rule, options: Options, lr: float, grad: float, weight: float, count: int
) -> tuple[float, float]:
    """Return how far an update moves an element, and what share of the weight its decay removes."""
    weights = torch.full((count,), weight, dtype=torch.float64, device="cpu")
    # The gradients cancel in the mean, where the decay then shows by itself.
    grads = grad * weights.new_tensor([1.0, -1.0]).repeat(count // 2)

    def second_move(options: Options) -> torch.Tensor:
        state = SimpleNamespace()
        for name, initial in rule.state.items():
            start = weight if initial == "weight" else options.get(initial, initial)
            setattr(state, name, weights.new_full(() if name in rule.scalars else (count,), start))
        for step, each in enumerate((grads / 2, grads), start=_LATE_UPDATE):
            given = {"lr": weights.new_tensor(lr), "step": weights.new_tensor(step), "unclamped_grad": each}
            arguments = {name: given[name] if name in given else options[name] for name in rule.arguments}
            moved = rule.function(weights, each, state, **arguments) - weights
        return moved

    if not options.get("weight_decay"):
        return second_move(options).std(correction=0).item(), 0.0
    move, with_more_decay = (second_move({**options, "weight_decay": each * _PROBE_DECAY}) for each in (1, 2))
    return move.std(correction=0).item(), abs((with_more_decay - move).mean().item()) / weight
