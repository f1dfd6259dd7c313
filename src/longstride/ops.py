"""The fused parts of a step, on plain lists of tensors.

Each function runs on the same back ends as the optimizers, takes DTensors, and reads nothing to the host.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from longstride.backends.control import LEARNING_RATES
from longstride.optim import lars
from longstride.rule import codecs
from longstride.rule.contract import Rule
from longstride.rule.options import SHARED, Option, Range
from longstride.step import shards
from longstride.step.plan import StepPlan
from longstride.step.plan_cache import planned

__all__ = ["clip_grad_norm_", "multi_lars", "multi_sgd_", "multi_sum_sq"]


@torch.no_grad()
def multi_sum_sq(tensors: Iterable[Tensor], *, backend: str = "auto") -> Tensor:
    """Each tensor's sum of squares, Σx², added in a fixed order.

    Args:
        tensors: Dense floating-point tensors of any shapes. A DTensor is summed over all its shards.
        backend: "auto", "portable", "numba" or "triton".

    Returns:
        A vector on the first tensor's device: float64 if any tensor is, else float32.

    Example:
        >>> import torch, longstride as ls
        >>> ls.ops.multi_sum_sq([torch.tensor([3.0, 4.0]), torch.ones(2, 3)])
        tensor([25.,  6.])
    """
    tensors = _tensor_list("tensors", tensors)
    if not tensors:
        return torch.zeros(0, dtype=torch.float32, device="cpu")
    with planned(_SCALE, {}, {"grad": tensors}, backend) as plan:
        return plan.grad_squares_per_entry().to(_result_dtype(tensors), copy=True)


@torch.no_grad()
def multi_lars(
    lrs: Tensor,
    weight_sum_sq: Tensor,
    grad_sum_sq: Tensor,
    weight_decays: Tensor,
    *,
    trust_coefficient: float = 0.001,
    eps: float = 0.0,
    grad_multiplier: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """Each tensor's learning rate under LARS (You, Gitman and Ginsburg, arXiv 1708.03888).

        lr·trust_coefficient·‖w‖ / (|grad_multiplier|·‖g‖ + weight_decay·‖w‖ + eps),  or lr if a norm is 0

    Args:
        lrs: Each tensor's base learning rate.
        weight_sum_sq, grad_sum_sq: ‖w‖² and ‖g‖², from `multi_sum_sq`.
        weight_decays: Each tensor's weight decay.
        trust_coefficient, eps, grad_multiplier: As in `LARS`.
        backend: "auto", "portable", "numba" or "triton".

    Example:
        >>> import torch, longstride as ls
        >>> one = torch.ones(1)
        >>> ls.ops.multi_lars(10 * one, 25 * one, 4 * one, 0 * one)
        tensor([0.0250])
    """
    count = lrs.numel() if isinstance(lrs, Tensor) else 0
    scaled = _vector("lrs", lrs, count).to(_result_dtype([lrs]), copy=True)
    given = {"weight_sum_sq": weight_sum_sq, "grad_sum_sq": grad_sum_sq, "weight_decays": weight_decays}
    by_name = {"weight": [scaled]}
    by_name |= {name: [_vector(name, vector, count).to(scaled, copy=True)] for name, vector in given.items()}
    numbers = {"trust_coefficient": trust_coefficient, "eps": eps, "grad_multiplier": grad_multiplier}
    with planned(_LARS_LRS, numbers, by_name, backend) as plan:
        plan.run(may_skip=False)
    return scaled


@torch.no_grad()
def multi_sgd_(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    lrs: Tensor,
    weight_decays: Tensor,
    *,
    buffers: Iterable[Tensor] | None = None,
    momentum: float = 0.0,
    master_weights: Iterable[Tensor] | None = None,
    grad_multiplier: float = 1.0,
    clip_grad_value: float | None = None,
    backend: str = "auto",
) -> None:
    """One SGD step in place, with a learning rate and a weight decay for each tensor.

    The learning rate goes into the momentum buffer:

        b ← momentum·b + lr·(g + weight_decay·w);   w ← w − b

    Args:
        params: The weights.
        grads: Their gradients, which are not changed.
        lrs, weight_decays: One number for each weight, in a vector that may stay on the device.
        buffers: The momentum buffers, zero at first. Needed unless `momentum` is 0.
        momentum: As above.
        master_weights: For 16-bit weights, float32 copies that take the step. Where a copy does not round to
            its weight, the weight is taken to have been changed, and replaces it.
        grad_multiplier: Multiplies every gradient first.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".

    Example:
        >>> import torch, longstride as ls
        >>> weights, grads = [torch.ones(2)], [torch.ones(2)]
        >>> ls.ops.multi_sgd_(weights, grads, torch.tensor([0.1]), torch.tensor([0.0]))
        >>> weights
        [tensor([0.9000, 0.9000])]
    """
    weights = _tensor_list("params", params)
    given = {"momentum": momentum, "grad_multiplier": grad_multiplier, "clip_grad_value": clip_grad_value}
    options = _SGD.checked(_SGD.defaults() | given | {"has_buffers": buffers is not None})
    if options["momentum"] and buffers is None:
        raise ValueError(f"momentum={momentum} needs buffers: one tensor of zeros for each weight.")
    lrs = _vector("lrs", lrs, len(weights))
    weight_decays = _vector("weight_decays", weight_decays, len(weights))
    by_name = {"weight": weights, "grad": _tensor_list("grads", grads, len(weights))}
    if buffers is not None:
        by_name["momentum_buffer"] = _tensor_list("buffers", buffers, len(weights))
    if master_weights is not None:
        by_name[codecs.MASTER] = _tensor_list("master_weights", master_weights, len(weights))
        for index, (weight, master) in enumerate(zip(weights, by_name[codecs.MASTER], strict=True)):
            if master.dtype != torch.float32 or weight.itemsize > master.itemsize:
                raise TypeError(
                    f"master_weights[{index}] is {master.dtype} for a {weight.dtype} weight, not float32."
                )
    if not weights:
        return
    column = _SGD.formula(options).coefficients.index(_EACH_TENSORS_DECAY)
    with planned(_SGD, options, by_name, backend, group_each=True) as plan:
        for workspace in plan.workspaces:
            workspace.buffers.coefficients[:, column] = weight_decays
        _run_at(plan, lrs)
    torch.autograd.graph.increment_version([t for name in by_name.keys() - {"grad"} for t in by_name[name]])


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, *, backend: str = "auto"
) -> Tensor:
    """Scale gradients in place so that the norm G of all of them together is at most `max_norm`.

        g ← g·max_norm / G,  if G > max_norm

    Unlike torch's function, this adds no 1e-6 to G. An optimizer's `max_grad_norm` does the same without
    writing the gradients, and is quicker. From Pascanu, Mikolov and Bengio, arXiv 1211.5063.

    Args:
        parameters: Tensors whose `.grad` is clipped. Tensors without a gradient are passed over.
        max_norm: The limit.
        backend: "auto", "portable", "numba" or "triton".

    Returns:
        G before clipping.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> ls.ops.clip_grad_norm_([weight], 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    limit: Any = Range("a number, at least 0", lambda value: value >= 0)("max_norm", max_norm)
    params = _tensor_list("parameters", [parameters] if isinstance(parameters, Tensor) else parameters)
    owners = [param for param in {id(param): param for param in params}.values() if param.grad is not None]
    if not owners:
        return torch.zeros((), dtype=torch.float32, device=params[0].device if params else "cpu")
    grads: list[Any] = [param.grad for param in owners]
    whole = [shards.reduced(grad) for grad in grads]
    with planned(_SCALE, {}, {"grad": whole}, backend) as plan:
        # A running sum, unlike torch's plain sum, does not depend on the number of threads.
        squares = plan.grad_squares_per_entry()
        norm = (squares.cumsum(0)[-1] if squares.is_cpu else squares.sum()).sqrt()
    with planned(_SCALE, {}, {"weight": [shards.local(grad) for grad in grads]}, backend) as plan:
        _run_at(plan, torch.where(norm > limit, limit / norm, 1.0))
    torch.autograd.graph.increment_version(grads)
    return norm.to(_result_dtype(grads))


# This coefficient stands in for the weight decays, which are written over it on the device. `index` finds this object.
_EACH_TENSORS_DECAY = float("nan")


def _sgd(weight: Tensor, grad: Tensor, state: Any, lr: float, momentum: float, has_buffers: bool) -> Tensor:
    move = lr * (grad + _EACH_TENSORS_DECAY * weight)
    if has_buffers:
        move = state.momentum_buffer = momentum * state.momentum_buffer + move
    return weight - move


def _lars_lrs(
    lrs: Tensor, _: Tensor, state: Any, trust_coefficient: float, eps: float, grad_multiplier: float
) -> Tensor:
    norms = state.weight_sum_sq.sqrt(), (grad_multiplier**2 * state.grad_sum_sq).sqrt()
    return lrs * lars.trust_ratio(*norms, trust_coefficient, state.weight_decays, eps)


_OF_LARS = {name: lars.LARS._rule.options[name] for name in (*SHARED, "momentum", "trust_coefficient", "eps")}
_SCALE = Rule("scale", lambda weight, grad, state, lr: lr * weight, SHARED)
_SGD = Rule("multi_sgd_", _sgd, _OF_LARS | {"has_buffers": Option(False)}, {"momentum_buffer": 0.0})
_LARS_LRS = Rule(
    "multi_lars", _lars_lrs, _OF_LARS, dict.fromkeys(["weight_sum_sq", "grad_sum_sq", "weight_decays"], 0.0)
)


def _run_at(plan: StepPlan, lrs: Tensor) -> None:
    for workspace in plan.workspaces:
        workspace.buffers.control[LEARNING_RATES:] = lrs
    plan.run(may_skip=False)


def _tensor_list(name: str, tensors: Iterable[Tensor], count: int | None = None) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{name} must be a list of tensors, not one tensor.")
    listed = list(tensors)
    if count is not None and len(listed) != count:
        raise ValueError(f"There are {count} params but {len(listed)} {name}.")
    for index, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}[{index}] is {type(tensor).__name__}, not a tensor.")
    return listed


def _vector(name: str, vector: Tensor, count: int) -> Tensor:
    if not isinstance(vector, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(vector).__name__}.")
    if vector.shape != (count,):
        raise ValueError(
            f"{name} must have shape ({count},), one number for each tensor, not {tuple(vector.shape)}."
        )
    return vector


def _result_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    is_double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    return torch.float64 if is_double else torch.float32
