"""Muon's stage for matrices: which matrices a tensor holds, and how their directions become updates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride.optim.muon import iteration
from longstride.optim.muon.iteration import Guard, Iteration, Polynomials
from longstride.rule import codecs
from longstride.rule.matrices import Layout

SECOND_MOMENT = "second_moment"
"""The name of NorMuon's state."""

TRANSPOSED = "transposed"
"""The key of a group whose tensors store their outputs as columns. Other groups do not hold the key."""

SCALES = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
    "unit_rms": lambda rows, columns: math.sqrt(max(rows, columns)),
}
# In elements. This bounds the iteration's temporaries, and on the CPU keeps them in cache.
_AT_ONCE = {"cpu": 1 << 20}
_AT_ONCE_ELSEWHERE = 1 << 25


class _Split(NamedTuple):
    """A tensor, seen as `layers` matrices on top of each other, each of which is cut into blocks of rows.

    Rows are outputs. For a transposed tensor, these are the sizes after its outputs have been made the rows.
    """

    layers: int
    blocks: tuple[int, ...]
    columns: int
    is_stack: bool


class Orthogonalise(NamedTuple):
    """A `MatrixStage`. `ls.Muon` describes the fields that are not listed here.

    Attributes:
        polynomials: The coefficients of each Newton-Schulz step.
        dtype: What to iterate in, or None for the fastest way that is as exact as bfloat16.
        scale: A key of `SCALES`.
    """

    polynomials: Polynomials
    dtype: torch.dtype | None
    guard: Guard
    scale: str
    flatten: bool | None
    row_blocks: int | tuple[int, ...]
    transposed: bool
    second_moment: str | None
    beta2: float

    @property
    def vector(self) -> str | None:
        return SECOND_MOMENT if self.second_moment else None

    def layout(self, shape: Sequence[int], label: str = "a tensor") -> Layout:
        split = self._split(shape, label)
        sides = (sorted((rows, split.columns)) for rows in split.blocks)
        cost = sum(short * short * (2 * long + short) for short, long in sides)
        length = sum(self._moment_lengths(split)) if self.second_moment else 0
        return Layout(split.is_stack, split.layers * cost, split.layers * length)

    def spectral_norm(self, outputs: float, inputs: float) -> float:
        blocks = self.row_blocks if isinstance(self.row_blocks, int) else len(self.row_blocks)
        return SCALES[self.scale](outputs / blocks, inputs)

    def direction_dtype(self, weight: Tensor, label: str) -> torch.dtype:
        """A direction is not yet normalised, so float16 could overflow."""
        if weight.is_complex():
            raise TypeError(f"Muon takes real matrices, but {label} is {weight.dtype}.")
        is_short = self.dtype == torch.bfloat16 or (self.dtype is None and not weight.is_cpu)
        return (
            torch.bfloat16
            if is_short and weight.dtype != torch.float64
            else codecs.compute_dtype(weight.dtype)
        )

    def transform(
        self, directions: Tensor, vectors: Tensor | None, order: Sequence[int], kernels: Any
    ) -> None:
        split, chosen = (
            self._split(directions.shape[1:]),
            iteration.choose(self.dtype, directions.device, kernels),
        )
        # For a whole matrix without a second moment, only the scale depends on which side has the outputs.
        is_whole = (split.is_stack or directions.ndim == 3) and len(split.blocks) == 1 and vectors is None
        if only_scale_differs := self.transposed and is_whole:
            split = split._replace(blocks=(split.columns,), columns=split.blocks[0])
        elif self.transposed:
            directions = directions.mT if split.is_stack else directions.transpose(1, 2)
        elif order[0] == 0 and not split.is_stack and self.second_moment != "long":
            # The order of a matrix's columns makes no difference, so channels-last needs no copy.
            directions = directions.permute(0, *(dim + 1 for dim in order))
        are_equal = len(set(split.blocks)) == 1
        for in_place, its_vectors in _few_at_once(directions, vectors):
            ordered = in_place.contiguous()
            layers = ordered.view(-1, sum(split.blocks), split.columns)
            by_block: Sequence[Any] = [None] * len(split.blocks)
            if its_vectors is not None:
                by_block = _blocks(its_vectors.view(len(layers), -1), self._moment_lengths(split), are_equal)
            for block, of_block in zip(_blocks(layers, split.blocks, are_equal), by_block, strict=False):
                for matrices, moments in _few_at_once(block, of_block):
                    self._orthogonalise(matrices, moments, chosen, only_scale_differs)
            if ordered is not in_place:
                in_place.copy_(ordered)

    def _orthogonalise(
        self, matrices: Tensor, moments: Tensor | None, chosen: Iteration, is_transposed: bool
    ) -> None:
        scale = SCALES[self.scale](*(matrices.mT if is_transposed else matrices).shape[1:])
        normalised, (*earlier, (a, b, c)) = (
            iteration.normalize(matrices, self.guard, chosen),
            self.polynomials,
        )
        if moments is None:
            # In the last step's coefficients, the scale costs neither a pass nor a rounding.
            chosen.kernels.cast(
                chosen.run(normalised, (*earlier, (scale * a, scale * b, scale * c))), matrices
            )
        else:
            update = chosen.run(normalised, self.polynomials)
            torch.mul(update, scale * self._normuon_factors(update, moments), out=matrices)

    def _normuon_factors(self, update: Tensor, moments: Tensor) -> Tensor:
        """Advance the second moments. Return the factors that divide by their roots and keep each matrix's norm.

        This is from Li et al., "NorMuon: Making Muon more efficient and scalable", arXiv 2510.05491.
        """
        dim = 1 if self.second_moment == "long" and update.size(2) > update.size(1) else 2
        dtype = torch.promote_types(update.dtype, moments.dtype)
        squares = torch.linalg.vector_norm(update, dim=dim, dtype=dtype).square_().to(moments.dtype)
        moments.lerp_(squares / update.size(dim), 1 - self.beta2)
        # The form "row" and its guard against zero are from dion. The form "long" and its guard are from nanochat.
        roots = moments.sqrt() + 1e-8 if self.second_moment == "row" else moments.clamp(min=1e-10).sqrt()
        before, after = squares.sum(1, keepdim=True), (squares / roots.square()).sum(1, keepdim=True)
        return ((before / after.clamp(min=torch.finfo(after.dtype).tiny)).sqrt() / roots).unsqueeze(dim)

    def _split(self, shape: Sequence[int], label: str = "a tensor") -> _Split:
        if len(shape) < 2:
            raise ValueError(
                f"Muon takes matrices, but {label} has shape {tuple(shape)}. Put it in a group with "
                '"rule": "adamw", as ls.muon_groups(model) does.'
            )
        if len(shape) == 3 and self.flatten is None:
            raise ValueError(
                f"The shape {tuple(shape)} of {label} could be a convolution's or that of stacked matrices. "
                'Give its group "flatten": True for the first or False for the second, or use ls.muon_groups(model).'
            )
        is_stack, given = len(shape) > 2 and self.flatten is False, self.row_blocks
        rows, columns, *kernel = shape[-2:] if is_stack else shape
        if self.transposed:
            rows, columns = columns, rows
        # A count of blocks may be huge, so it is checked before it is used.
        if rows % given if isinstance(given, int) else sum(given) != rows:
            outputs = "output columns" if self.transposed else "rows"
            raise ValueError(f"row_blocks={given} does not divide the {rows} {outputs} of {label}.")
        if isinstance(given, int):
            given = (rows // given,) * given if rows else (0,)
        return _Split(math.prod(shape[:-2]) if is_stack else 1, given, columns * math.prod(kernel), is_stack)

    def _moment_lengths(self, split: _Split) -> list[int]:
        """How many values of the second moment go with each block of one layer."""
        return [max(rows, split.columns if self.second_moment == "long" else 0) for rows in split.blocks]


def _few_at_once(tensors: Tensor, moments: Tensor | None) -> list[tuple[Tensor, Tensor | None]]:
    most = max(1, _AT_ONCE.get(tensors.device.type, _AT_ONCE_ELSEWHERE) // tensors.shape[1:].numel())
    parts = [slice(first, first + most) for first in range(0, len(tensors), most)]
    return [(tensors[part], None if moments is None else moments[part]) for part in parts]


def _blocks(layers: Tensor, lengths: Sequence[int], are_equal: bool) -> Sequence[Tensor]:
    """Views of the blocks along the second dimension. Equal blocks are joined along the first dimension.

    The caller says whether the blocks of rows are equal, since unequal blocks can have equally long second moments.
    """
    return (
        [layers.view(-1, lengths[0], *layers.shape[2:])] if are_equal else layers.split(list(lengths), dim=1)
    )
