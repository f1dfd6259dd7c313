"""Makes a step's control vector in a single launch."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from longstride.backends import control, passes
from longstride.backends.control import DeviceControl, Rate, Signals, TableRate
from longstride.backends.triton import kernels

_KINDS = {torch.float32: control.FLOAT32, torch.float64: control.FLOAT64}


class FusedControl(DeviceControl):
    def tick(self, rates: Sequence[Rate], signals: Signals) -> Tensor:
        if any(isinstance(rate, Tensor) and rate.dtype not in _KINDS for rate in rates):
            return super().tick(rates, signals)
        vector = self.next_rates.new_empty(passes.RATES + len(rates))
        sources = self._sources.send(self._describe(rates, signals.max_grad_norm))
        found_inf, grad_scale = (None if flag is None else flag.to(self.device) for flag in signals[:2])
        squares = signals.grad_squares
        kernels.launch(
            kernels.tick,
            1,
            vector,
            self.counts,
            self.next_rates,
            sources,
            len(rates),
            found_inf,
            grad_scale,
            squares,
            0 if squares is None else len(squares),
            triton.next_power_of_2(len(rates)),
        )
        return vector

    def _describe(self, rates: Sequence[Rate], max_grad_norm: float | None) -> np.ndarray:
        # Addresses are below 2**53, so float64 holds them exactly.
        sources = super()._describe(rates, max_grad_norm)
        for row, rate in zip(sources, rates, strict=False):
            if isinstance(rate, TableRate):
                table = rate.table
                row[:] = control.TABLE, rate.scale, table.values.data_ptr(), table.start, table.last
            elif isinstance(rate, Tensor) and rate.dtype in _KINDS:
                row[:] = _KINDS[rate.dtype], 1.0, rate.data_ptr(), 0, 0
        return sources
