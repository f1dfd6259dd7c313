"""A small decoder for next-token training, with rotary positions, RMSNorm and QK-norm.

A forward pass reads nothing to the host and keeps no state, so CUDA graphs and `torch.compile` can capture
all of it.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from longstride.train.recipe.values import Count, Real
from longstride.train.support.errors import TrainingError

_EPS = 1e-6
_LONGEST_WAVE = 10_000


def rotated(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate pairs of features by their position's angles, so that an attention score depends on distance alone."""
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        # The query, key and value are separate layers, so that Muon and a trust ratio treat each as its own matrix.
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (
            layer(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # Queries and keys of a fixed length bound the scores, which keeps training stable at high learning rates.
        query, key = (
            rotated(functional.rms_norm(each.float(), each.shape[-1:], eps=_EPS), cos, sin).to(value.dtype)
            for each in (query, key)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width, _EPS), Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width, _EPS)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), cos, sin, mask)
        activations = self.up(self.mlp_norm(hidden)).relu()
        return hidden + self.down(activations * activations)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * (logits.float() / cap).tanh()


class CappedLinear(nn.Linear):
    """The head. It applies the cap itself, so that a loss can take the place of the head and its cap together."""

    def __init__(self, width: int, vocab_size: int, cap: float | None) -> None:
        super().__init__(width, vocab_size, bias=False)
        self.cap = cap

    def forward(self, hidden: Tensor) -> Tensor:
        return capped(super().forward(hidden), self.cap)


class GPT(nn.Module):
    """Maps tokens of the shape (batch, positions) to the logits of each position's next token."""

    def __init__(self, vocab_size: int, layers: int, width: int, heads: int, logit_cap: float | None) -> None:
        super().__init__()
        self.pairs = width // heads // 2
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, _EPS), CappedLinear(width, vocab_size, logit_cap)

    def get_output_embeddings(self) -> nn.Module:
        """Name the head, as the models of transformers do."""
        return self.head

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """With `position_ids`, a document starts at each position 0, and attends only to itself."""
        mask = None
        positions, pairs = (
            torch.arange(count, dtype=torch.float32, device=input_ids.device)
            for count in (input_ids.shape[1], self.pairs)
        )
        if position_ids is not None:
            positions, documents = position_ids[:, None].float(), (position_ids == 0).cumsum(1)[:, None]
            mask = (documents[..., :, None] == documents[..., None, :]).tril()
        angles = positions[..., None] * _LONGEST_WAVE ** (-pairs / self.pairs)
        hidden, cos, sin = self.embedding(input_ids), angles.cos(), angles.sin()
        for block in self.blocks:
            hidden = block(hidden, cos, sin, mask)
        return self.head(self.norm(hidden))


def gpt(
    vocab_size: Count,
    layers: Count = 12,
    width: Count = 768,
    heads: Count = 6,
    logit_cap: Annotated[Real, Field(gt=0)] | None = None,
    zero_init: bool = False,
) -> nn.Module:
    """With `zero_init`, the head and the layers that add to the residual stream start at zero."""
    if width % (2 * heads):
        raise TrainingError(f"model.width ({width}) must be a multiple of twice model.heads ({heads}).")
    model = GPT(vocab_size, layers, width, heads, logit_cap)
    for name, weight in model.named_parameters():
        if zero_init and name.endswith(("out.weight", "down.weight", "head.weight")):
            nn.init.zeros_(weight)
    return model
