"""A linear layer and the measures on its logits, computed for a chunk of tokens at a time.

The cross-entropy's gradients are computed at once, while a chunk's logits are at hand. So no logits are kept for the
backward pass, and none are computed twice.

torch's `linear_cross_entropy` does this where it can. Older releases lack it, and it has no cap and no label smoothing.
In 16 bits it also adds up the loss and the weight's gradient in 16 bits. `_SummedCrossEntropy` serves instead.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from longstride import _torch
from longstride.train.model.gpt import capped

# On a CPU, a larger tensor would be mapped afresh for each chunk. A GPU needs larger chunks to stay busy.
_LOGITS_ON_HOST, _LOGITS_ON_DEVICE = 7 * 2**20, 2**26

ChunkLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes a chunk's logits, its targets and their weights, and returns the weighted sum of the losses."""


def tokens_in_chunk(weight: Tensor) -> int:
    """Each chunk reads and writes the weight's whole gradient, so a chunk is never far smaller than the weight."""
    vocab_size, width = weight.shape
    tokens = max((_LOGITS_ON_HOST if weight.is_cpu else _LOGITS_ON_DEVICE) // vocab_size, width // 2, 1)
    return 1 << (tokens.bit_length() - 1)


@_torch.opaque
def summed_cross_entropy(
    layer: nn.Linear,
    hidden: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    smoothing: float,
    compiles: bool,
) -> Tensor:
    """The sum of the tokens' losses, each multiplied by its weight if there are `weights`. `hidden` is a matrix."""
    dtype, cap = _compute_dtype(layer.weight), getattr(layer, "cap", None)
    hidden = hidden.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        is_plain = cap is None and weights is None and not smoothing and dtype.itemsize > 2
        if is_plain and hasattr(functional, "linear_cross_entropy"):
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=tokens_in_chunk(layer.weight))
            return functional.linear_cross_entropy(
                hidden, layer.weight, targets, linear_bias=layer.bias, reduction="sum", options=options
            )
        chunk_loss = partial(
            _compiled_chunk_loss() if compiles else _chunk_loss, cap=cap, smoothing=smoothing
        )
        weights = torch.ones_like(targets, dtype=torch.float32) if weights is None else weights
        # In float16, only the loss scale keeps the gradients in range, and it is not known before the backward pass.
        grads_in_forward = torch.is_grad_enabled() and dtype != torch.float16
        return _SummedCrossEntropy.apply(
            hidden, layer.weight, layer.bias, targets, weights, chunk_loss, grads_in_forward
        )


@torch.no_grad()
def values_per_token(
    layer: nn.Linear, hidden: Tensor, targets: Tensor, functions: Sequence[Callable[[Tensor, Tensor], Tensor]]
) -> list[Tensor]:
    """Each function's value for each token. All the functions share a chunk's logits."""
    dtype, rows = _compute_dtype(layer.weight), []
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    for chunk in _chunks(hidden, weight):
        logits = capped(functional.linear(hidden[chunk].to(dtype), weight, bias), getattr(layer, "cap", None))
        logits = _at_least_float32(logits)
        rows.append([function(logits, targets[chunk]) for function in functions])
    return [torch.cat(column) for column in zip(*rows, strict=True)]


class _SummedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.chunk_loss, ctx.grads_in_forward = arguments
        needed = [ctx.grads_in_forward and each for each in ctx.needs_input_grad[:3]]
        total, gradients = _loss_and_gradients(tensors, ctx.chunk_loss, needed)
        ctx.save_for_backward(*(gradients if ctx.grads_in_forward else tensors))
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:  # type: ignore[override]
        if ctx.grads_in_forward:
            gradients = [each if each is None else each.mul_(factor) for each in ctx.saved_tensors]
        else:
            *tensors, weights = ctx.saved_tensors
            _, gradients = _loss_and_gradients(
                [*tensors, weights * factor], ctx.chunk_loss, ctx.needs_input_grad[:3]
            )
        return *gradients, None, None, None, None


def _loss_and_gradients(
    tensors: Sequence[Any], chunk_loss: ChunkLoss, needed: Sequence[bool]
) -> tuple[Tensor, list[Any]]:
    """Return the loss, and the `needed` gradients of the hidden states, the weight and the bias, in 32 bits or more."""
    hidden, weight, bias, targets, weights = tensors
    wide = torch.promote_types(hidden.dtype, torch.float32)
    gradients: list[Any] = [
        torch.zeros_like(each, dtype=wide) if is_needed else None
        for each, is_needed in zip(tensors[:3], needed, strict=True)
    ]
    of_hidden, of_weight, of_bias = gradients
    hidden, weight = hidden.detach(), weight.detach().to(hidden.dtype)
    bias = None if bias is None else bias.detach().to(hidden.dtype)
    total = hidden.new_zeros((), dtype=wide)
    for chunk in _chunks(hidden, weight):
        with torch.enable_grad():
            logits = functional.linear(hidden[chunk], weight, bias).requires_grad_(any(needed))
            loss = chunk_loss(logits, targets[chunk], weights[chunk])
        total += loss
        if not any(needed):
            continue
        (of_logits,) = torch.autograd.grad(loss, logits)
        if of_hidden is not None:
            of_hidden[chunk] = of_logits @ weight
        if of_weight is not None and hidden.dtype == wide:
            of_weight.addmm_(of_logits.T, hidden[chunk])
        elif of_weight is not None:
            of_weight += of_logits.T @ hidden[chunk]
        if of_bias is not None:
            of_bias += of_logits.sum(0, dtype=wide)
    return total, gradients


def _chunk_loss(
    logits: Tensor, targets: Tensor, weights: Tensor, cap: float | None, smoothing: float
) -> Tensor:
    logits = _at_least_float32(capped(logits, cap))
    return (
        functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing) * weights
    ).sum()


@cache
def _compiled_chunk_loss() -> Any:
    """The loop over the chunks is not compiled, since the compiler would unroll it."""
    return torch.compile(_chunk_loss, dynamic=False)


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """A padding batch may have no tokens, and then has one empty chunk."""
    size = tokens_in_chunk(weight)
    return (slice(start, start + size) for start in range(0, max(1, len(hidden)), size))


def _compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype that a linear layer with this weight would multiply in."""
    is_cast = torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(weight.device.type) if is_cast else weight.dtype


def _at_least_float32(logits: Tensor) -> Tensor:
    return logits.float() if logits.itemsize == 2 else logits
