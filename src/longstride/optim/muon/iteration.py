"""The Newton-Schulz iteration on a stack of equal matrices, with its normalisation and its form for each device.

A step X ← a·X + (b·A + c·A²)·X, with A = X·Xᵀ, applies one odd polynomial to each singular value of X. A few steps
bring the singular values near 1: see Jordan et al., "Muon", https://kellerjordan.github.io/posts/muon/.

The Gram form takes several steps on the small matrix A, and only then multiplies X. It is from Zhang, Amsel, Chen
and Dao, "Gram Newton-Schulz", https://dao-ailab.github.io/blog/2026/gram-newton-schulz/, as is its restart.
"""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longstride import _torch
from longstride.backends.protocol import MatrixKernels

Polynomials = tuple[tuple[float, float, float], ...]

# Rounding errors in the Gram matrix grow with each step, so it is made afresh after 2 steps, then 3, and so on.
_STEPS_ON_ONE_GRAM = (2, 3)
# By step: a number below most eigenvalues of X·Xᵀ, once the first steps have raised them towards 1.
_CENTRES = {3: 0.25, 4: 0.5}
# A dead unit's momentum decays until its squares are subnormal, and a CPU is 50 times as slow on subnormals.
_NEGLIGIBLE = 1e-15
# Between these sizes, float32 can add up the squares of a matrix without overflow, and loses none that matter.
_SMALL, _LARGE = 1e-12, 1e12


class Guard(NamedTuple):
    """The options that turn a matrix's norm into its divisor. `ls.Muon` describes them."""

    eps: float
    eps_clamp: bool
    safety_factor: float


class Iteration(NamedTuple):
    """One way to run the iteration.

    Attributes:
        gram_from: Matrices whose aspect ratio is above this number take the Gram form.
        is_centred: Whether late steps take a multiple of the identity out of X·Xᵀ before that is rounded. In
            bfloat16 the rounding of its diagonal is the largest error left by then.
    """

    dtype: torch.dtype
    gram_from: float = float("inf")
    kernels: MatrixKernels = MatrixKernels()
    is_centred: bool = False

    def run(self, stack: Tensor, polynomials: Polynomials) -> Tensor:
        """Orthogonalise matrices that have been normalised, and cast to `dtype`."""
        is_tall, product = stack.size(1) > stack.size(2), self.kernels.product
        x = stack.mT if is_tall else stack
        lengths = _STEPS_ON_ONE_GRAM if x.size(2) > self.gram_from * x.size(1) else (1,)
        for index, steps in enumerate(_cut(polynomials, lengths)):
            if self.is_centred and (centre := _CENTRES.get(index)):
                ((a, b, c),), identity = steps, torch.eye(x.size(1), dtype=x.dtype, device=x.device)
                shifted = ((a + b * centre + c * centre**2, b + 2 * c * centre, c),)
                factor, own_share = self._factor(product(x, x.mT, identity, 1.0, -centre), shifted)
            else:
                factor, own_share = self._factor(product(x, x.mT), steps)
            # A tall matrix is multiplied from the right, so that it is never copied into another order.
            operands = (stack, factor.mT) if is_tall else (factor, stack)
            stack = torch.baddbmm(stack, *operands, beta=own_share) if own_share else torch.bmm(*operands)
            x = stack.mT if is_tall else stack
        return stack

    def _factor(self, gram: Tensor, steps: Polynomials) -> tuple[Tensor, float]:
        """The matrix Q and the number a, such that these steps take X to a·X + Q·X. `gram` is X·Xᵀ."""
        product, (a, b, c) = self.kernels.product, steps[0]
        z = product(gram, gram, gram, c, b)
        if len(steps) == 1:
            return z, a
        q, first_share = z, a
        for following in steps[1:]:
            # With Z = a·I + z, the next Gram matrix is Z·gram·Z. The a·I is added where the sums are in float32.
            half = product(gram, z, gram, 1.0, a)
            gram, (a, b, c) = product(z, half, half, 1.0, a), following
            if q is z:  # Q starts as the first Z, in the memory of a z that is no longer needed.
                q.diagonal(dim1=1, dim2=2).add_(first_share)
            z = product(gram, gram, gram, c, b)
            q = product(q, z, q, 1.0, a)
        return q, 0.0


def _cut(polynomials: Polynomials, lengths: tuple[int, ...]) -> Iterator[Polynomials]:
    for length in cycle(lengths):
        if not polynomials:
            return
        yield polynomials[:length]
        polynomials = polynomials[length:]


def choose(dtype: torch.dtype | None, device: torch.device, fused: MatrixKernels | None) -> Iteration:
    """The choice depends on the kind of device, and never on a timing, so that a run can be repeated exactly.

    A dtype that the options name gets the plain iteration. `fused` is the back end's kernels for float16, if any.
    """
    if dtype is not None:
        return Iteration(dtype, kernels=fused if fused and dtype == torch.float16 else MatrixKernels())
    # The Gram form is too coarse in bfloat16. It saves work from these aspect ratios on.
    if fused is not None:
        return Iteration(torch.float16, 1.0, fused)
    if device.type == "cuda":
        return Iteration(torch.float16, 1.5)
    if device.type != "cpu":
        return Iteration(torch.bfloat16, is_centred=True)
    # After `set_float32_matmul_precision("medium")`, float32 products are rounded as bfloat16 products are.
    if _torch.cpu_prefers_bfloat16() or torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        return Iteration(torch.bfloat16, is_centred=True)
    return Iteration(torch.float32, 1.5)


def normalize(matrices: Tensor, options: Guard, iteration: Iteration) -> Tensor:
    """A copy in the iteration's dtype, whose singular values are at most 1. `matrices` may be overwritten."""
    normalized = torch.empty(matrices.shape, dtype=iteration.dtype, device=matrices.device)
    iteration.kernels.cast(matrices, normalized, _divisors(matrices, options, iteration))
    if normalized.is_cpu and iteration.dtype == torch.float32:
        return functional.hardshrink(normalized, _NEGLIGIBLE)
    return normalized


def _divisors(matrices: Tensor, options: Guard, iteration: Iteration) -> Tensor:
    """What to divide each matrix by. A matrix whose squares do not fit its dtype may first be rescaled in place.

    The norm is taken here, of the whole matrix, and not from the first stage's sums. Those sums cover all of a
    tensor's blocks together, and their rounding depends on how the tensor is sharded.
    """
    dtype = torch.promote_types(matrices.dtype, torch.float32)
    tiny = torch.finfo(dtype).tiny
    eps = max(options.eps, tiny)  # So that a zero matrix stays zero.
    if iteration.kernels.norms is not None and dtype == torch.float32:
        return _with_eps(iteration.kernels.norms(matrices), eps, options)
    if matrices.is_cpu:  # Only on the CPU can the norms be read without waiting for a device.
        divisors = _with_eps(_norms(matrices, dtype), eps, options)
        if all(_SMALL <= divisor < math.inf for divisor in divisors.flatten().tolist()):
            return divisors
    largest = torch.linalg.vector_norm(matrices, math.inf, dim=(1, 2), keepdim=True).to(dtype)
    units = torch.where((largest < _SMALL) | (largest > _LARGE), largest.clamp(min=tiny), 1.0)
    return _with_eps(_norms(matrices.div_(units), dtype), torch.full_like(units, eps).div_(units), options)


def _norms(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    of_rows = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=dtype)
    return torch.linalg.vector_norm(of_rows, dim=1, keepdim=True)


def _with_eps(norms: Tensor, eps: float | Tensor, options: Guard) -> Tensor:
    if options.safety_factor != 1:
        norms *= options.safety_factor
    return norms.clamp_(min=eps) if options.eps_clamp else norms.add_(eps)  # type: ignore[arg-type]
