"""Muon's options, dialects and function. Stored pickles name this module."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from longstride._values import as_number
from longstride.integrations.deepspeed import shape_of
from longstride.optim import formulas, new_group
from longstride.optim.base import FusedOptimizer
from longstride.optim.classes import built_in
from longstride.optim.muon.iteration import Guard
from longstride.optim.muon.stage import SCALES, TRANSPOSED, Orthogonalise
from longstride.rule.contract import Group
from longstride.rule.matrices import on_matrices
from longstride.rule.options import BETA, FINITE, NotNegative, Range, items_of, one_of, switch
from longstride.step.gather import label_of
from longstride.step.groups import APPLIED

# Jordan et al., https://kellerjordan.github.io/posts/muon/. Every step takes the same three coefficients.
_JORDAN = (3.4445, -4.7750, 2.0315)
_TIMM = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., "The Polar Express", arXiv 2505.16932, computed for five steps and a safety factor of 1.02.
_POLAR_EXPRESS = (
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
)
_STEPS = Range("a whole number from 0 to 99", lambda value: value in range(100))
_ROWS = Range("a whole number, at least 1", lambda value: value >= 1 and value.is_integer())
_FACTOR = Range("a finite number, at least 1", lambda value: 1 <= value < math.inf)
_DIALECTS: dict[str, dict[str, Any]] = {
    "torch": {},
    "jordan": {"lr": 0.02, "weight_decay": 0.0, "eps_clamp": False},
    "moonlight": {"momentum_form": "sum", "eps_clamp": False, "adjust_lr_fn": "match_rms_adamw"},
    "timm": {
        "lr": 0.02,
        "weight_decay": 0.0,
        "nesterov": False,
        "ns_coefficients": _TIMM,
        "adjust_lr_fn": "match_rms_adamw",
        "flatten": True,
    },
    "optax": {"weight_decay": 0.0, "momentum_form": "debiased", "eps": 1e-8, "eps_clamp": False},
    "dion": {
        "lr": 0.01,
        "weight_decay": 0.01,
        "momentum_form": "sum",
        "nesterov": False,
        "ns_coefficients": _POLAR_EXPRESS,
        "eps": 1e-8,
        "eps_clamp": False,
        "safety_factor": 1.02,
        "adjust_lr_fn": "spectral_unclamped",
        "flatten": False,
    },
}
# The keys by which other libraries' groups choose between Muon and AdamW, each with the value that means Muon.
_FOREIGN_ROUTING = {"use_muon": True, "use_fallback": False, "algorithm": "muon"}


def _ns_coefficients(name: str, value: Any) -> tuple[Any, ...]:
    items = items_of(value) or []
    is_one_triple = all(as_number(item) is not None for item in items)
    triples = [items] if is_one_triple else [items_of(item) or [] for item in items]
    if any(len(triple) != 3 for triple in triples):
        raise ValueError(f"{name} must be three numbers, or three for each step, not {value!r}.")
    plain = tuple(tuple(FINITE(f"Each of {name}", number) for number in triple) for triple in triples)
    return plain[0] if is_one_triple else plain


def _row_blocks(name: str, value: Any) -> int | tuple[int, ...]:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 1:
        return value  # It may be too large for a float.
    if not (items := items_of(value)):
        return int(_ROWS(name, value))
    return tuple(int(_ROWS(f"Each of {name}", rows)) for rows in items)


def _check_group(group: Group, defaults: Group) -> None:
    for key, for_muon in _FOREIGN_ROUTING.items():
        if group.get(key, for_muon) != for_muon:
            raise ValueError(
                f'A group has {key}={group[key]!r}, but would take Muon\'s steps. For AdamW, give it "rule": "adamw".'
            )
    stage = Muon._rule.formula(Muon._rule.checked(group)).matrices
    params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
    names = dict(enumerate(group.get("param_names", ())))
    for index, item in enumerate(params):
        name, param = item if isinstance(item, tuple) else (names.get(index), item)
        if isinstance(param, Tensor) and not is_lazy(param):
            stage.layout(shape_of(param), label_of(name) if name else f"tensor {index} of a group")


class _MuonBase(FusedOptimizer):
    def _resolved(self, given: Any, others: Sequence[Group]) -> Group:
        group = super()._resolved(given, others)
        has_fixed_lr = APPLIED not in given and new_group.as_schedule(group["lr"]) is None
        if (
            (own := self._rule.of(group)) is not self._rule
            and has_fixed_lr
            and new_group.as_schedule(self.defaults["lr"])
        ):
            raise ValueError(
                f"This {own.name} group would stay at lr={group['lr']}, while Muon's learning rate follows the "
                "schedule. For both to follow the schedule, give the group an lr_scale in place of its lr. "
                f"For a fixed learning rate, give it lr=ls.schedules.constant({group['lr']})."
            )
        return group


@built_in(
    arguments="* process_group cuda_graph",
    optional=[TRANSPOSED],
    base=_MuonBase,
    state={"momentum_buffer": 0.0},
    dialects=_DIALECTS,
    check_group=_check_group,
)
def Muon(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    weight_decay: NotNegative = 0.1,
    momentum: NotNegative = 0.95,
    nesterov: bool = True,
    ns_coefficients: Annotated[Sequence[Any], _ns_coefficients] = _JORDAN,
    eps: NotNegative = 1e-7,
    ns_steps: Annotated[int, lambda name, value: int(_STEPS(name, value))] = 5,
    adjust_lr_fn: Annotated[str | None, one_of(None, *SCALES)] = None,
    *,
    step: Tensor,
    dialect: str,
    ns_dtype: Annotated[
        str | torch.dtype, one_of("auto", "bfloat16", "float16", "float32", "float64")
    ] = "auto",
    momentum_form: Annotated[str, one_of("average", "sum", "debiased")] = "average",
    eps_clamp: bool = True,
    safety_factor: Annotated[float, _FACTOR] = 1.0,
    flatten: Annotated[
        bool | None, lambda name, value: None if value is None else switch(name, value)
    ] = None,
    row_blocks: Annotated[int | Sequence[int], _row_blocks] = 1,
    second_moment: Annotated[str | None, one_of(None, "row", "long")] = None,
    beta2: Annotated[float, BETA] = 0.95,
    cautious_decay: bool = False,
    transposed: bool = False,
) -> Tensor:
    """Momentum whose matrices are orthogonalised, as a drop-in for `torch.optim.Muon`.

        b ← momentum·b + (1 − momentum)·g;   d = (1 − momentum)·g + momentum·b with nesterov, else b
        X = d / ‖d‖;   ns_steps times:  A = X·Xᵀ;  X ← α·X + (β·A + γ·A²)·X
        w ← (1 − lr·weight_decay)·w − lr·s·X,  where s depends on the matrix's shape

    Embeddings, the output layer and vectors belong in a group with `"rule": "adamw"`: see `muon_groups`.
    A group whose layers store their outputs as columns needs `"transposed": True`, which `muon_groups` sets.
    Under FSDP2 and tensor parallelism each matrix is orthogonalised by one rank.

    Args:
        weight_decay: Times lr, the share of each weight that a step removes.
        momentum: The buffer's decay.
        nesterov: Look one step ahead.
        ns_coefficients: (α, β, γ), or one such triple for each step, of which the last repeats.
        eps: The least that d is divided by. A direction with a smaller norm gives a smaller step.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: s, for r outputs and c inputs: "original" is √max(1, r/c), "match_rms_adamw" is
            0.2·√max(r, c), "spectral_unclamped" is √(r/c), and "unit_rms" is √max(r, c). None is the dialect's.
        ns_dtype: What to iterate in, as a dtype or its name. "auto" takes the fastest way that is at least
            as close to exact arithmetic as the dialect's own.
        momentum_form: "average" as above; "sum" adds g whole; "debiased" corrects the average as Adam does.
        eps_clamp: Divide by max(‖d‖, eps), and not by ‖d‖ + eps.
        safety_factor: Multiplies ‖d‖.
        flatten: True takes a tensor as one matrix of shape[0] rows, as for a convolution. False takes it as
            a stack of matrices in its last two dimensions, as for experts. None flattens four or more
            dimensions, and refuses three.
        row_blocks: Treat blocks of rows as matrices of their own, as for a fused QKV. Either how many equal
            blocks there are, or each block's number of rows. In a transposed group, the blocks are of columns.
        second_moment: NorMuon. Divide X by the root of a running mean square, and then restore its norm.
            "row" keeps a value for each output, and "long" one for each index of the longer side.
        beta2: The decay of that mean square.
        cautious_decay: Decay a weight only where the update also moves it towards zero.
        process_group: Under DDP, the replicas' group, such as `torch.distributed.group.WORLD`. Each rank then
            orthogonalises a share of the matrices. All must have the same gradients, and step together.
        cuda_graph: On a GPU, replay the orthogonalisation from a CUDA graph, which keeps its temporary memory.

    Example:
        >>> import torch, longstride as ls
        >>> weight = torch.zeros(2, 2, requires_grad=True)
        >>> optimizer = ls.Muon([weight], lr=0.1, ns_dtype="float32")
        >>> weight.grad = torch.tensor([[100.0, 0.0], [0.0, 1.0]])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([[-0.0696,  0.0000],
                [ 0.0000, -0.0699]])

    Paper:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
        For `second_moment`: Li et al., "NorMuon: Making Muon more efficient and scalable", arXiv 2510.05491.
    """
    if momentum_form == "debiased" and momentum >= 1:
        raise ValueError(f'momentum_form="debiased" needs a momentum below 1, not {momentum}.')
    share = 1.0 if momentum_form == "sum" else 1 - momentum
    buffer = state.momentum_buffer = momentum * state.momentum_buffer + share * grad
    now, ahead = (formulas.bias(momentum, step + k) if momentum_form == "debiased" else 1.0 for k in (0, 1))
    direction = share / now * grad + momentum / ahead * buffer if nesterov else 1 / now * buffer
    state.weight_norm, state.update_norm = weight.norm(), direction.norm()

    triples: Any = ns_coefficients if isinstance(ns_coefficients[0], tuple) else (ns_coefficients,)
    polynomials = (*triples, *triples[-1:] * ns_steps)[:ns_steps] or ((1.0, 0.0, 0.0),)
    # optax iterates in float32, and the other libraries in bfloat16.
    dtype = getattr(torch, str(ns_dtype), torch.float32 if dialect == "optax" else None)
    shaping: Any = adjust_lr_fn or "original", flatten, row_blocks, transposed, second_moment, beta2
    update = on_matrices(
        Orthogonalise(polynomials, dtype, Guard(eps, eps_clamp, safety_factor), *shaping), direction
    )
    decayed = (1 - lr * weight_decay) * weight
    return (torch.where(update * weight < 0, weight, decayed) if cautious_decay else decayed) - lr * update
