"""The stage for whole matrices, which runs between two passes. A rule's own folder supplies what it computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from longstride.rule.trace import Symbol, spread
from longstride.rule.traced import Traced

DIRECTION = "_direction"
"""The scratch tensor that the first pass fills, the stage replaces, and the last pass reads."""


class Layout(NamedTuple):
    """How a stage sees a tensor of some shape.

    Attributes:
        is_stack: Whether the slices along the first dimension are independent, so that ranks may share them out.
        cost: A number that is proportional to the work.
        vector_length: The length of the stage's state. Each slice of a stack has an equal part of that vector.
    """

    is_stack: bool
    cost: int
    vector_length: int


class MatrixStage(Protocol):
    """A function on stacks of equal tensors. Tensors share a stack only if their stages are equal."""

    @property
    def vector(self) -> str | None:
        """The name of its state, if it has any: one flat vector for each tensor, which every rank has whole."""

    def layout(self, shape: Sequence[int], label: str = ...) -> Layout:
        """Raises if a tensor of this shape cannot be taken."""

    def spectral_norm(self, outputs: float, inputs: float) -> float:
        """Roughly the largest singular value of the result, for a matrix of this shape."""

    def direction_dtype(self, weight: Tensor, label: str) -> torch.dtype:
        """The dtype in which the weight's direction is stored and sent. Raises if the weight cannot be taken."""

    def transform(
        self, directions: Tensor, vectors: Tensor | None, order: Sequence[int], kernels: Any
    ) -> None:
        """Change the `directions` and their `vectors` in place. On a GPU, a CUDA graph must be able to capture this.

        `order` has a direction's dimensions, from the outermost in memory. `kernels` is `MatrixKernels` or None.
        """


def on_matrices(stage: MatrixStage, direction: Any) -> Any:
    """In an optimizer's function, the result of `stage`. The function may reduce nothing but what `stats()` shows."""
    return Traced(Symbol("matrices", (spread(direction.symbol),), stage, uniform=False))
