"""Sharded gradients and optimizer state, with weights that stay whole through an update. It runs on FSDP2."""

from collections.abc import Sequence

from torch import Tensor, nn

from longstride.train.data.batches import MicroBatchSpec
from longstride.train.distributed.strategies.fsdp import FSDP


class ZeRO2(FSDP):
    """An update's first forward pass gathers the weights, and its last backward pass reduces the gradients.

    FSDP2 adds up the micro-batches' gradients in the dtype that they travel in. A sum in bfloat16 stops growing after
    a few hundred micro-batches. So if gradients travel in bfloat16, this class adds them up in float32 first.
    """

    frees_blocks = False

    def wrap(self, task: nn.Module) -> nn.Module:
        self._reduces = True
        self._sums: dict[Tensor, Tensor] = {}
        wrapped = super().wrap(task)
        if self.options.reduce_dtype is not None:
            for param in self._gathered:
                param.register_post_accumulate_grad_hook(self._add_to_sum)
        return wrapped

    def backward(
        self, spec: MicroBatchSpec, tensors: Sequence[Tensor], gradients: Sequence[Tensor] | None = None
    ) -> None:
        while self._reduces and self._sums:
            param, total = self._sums.popitem()
            param.grad = total.to(param.dtype)
        super().backward(spec, tensors, gradients)

    def _prepare_pass(self, ends_update: bool) -> None:
        self._reduces = ends_update
        for unit in self._units:
            unit.set_requires_gradient_sync(ends_update, recurse=False)
            unit.set_reshard_after_backward(ends_update, recurse=False)

    def _end_pass(self) -> None:
        """The settings stay, so a backward pass between micro-batches, as of a coupled loss, reduces nothing."""

    def _zero_missing_gradients(self, params: list[Tensor], _: Tensor) -> None:
        if self._reduces or self.options.reduce_dtype is None:
            super()._zero_missing_gradients(params, _)

    def _add_to_sum(self, param: Tensor) -> None:
        if not self._reduces and (gradient := param.grad) is not None:
            total, param.grad = self._sums.get(param), None
            self._sums[param] = gradient.float() if total is None else total.add_(gradient)
