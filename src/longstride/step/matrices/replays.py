"""Replays the stage for matrices from CUDA graphs, because launching its kernels takes longer than running them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from longstride import _cuda_graphs
from longstride.backends import memory
from longstride.step.matrices.rounds import Round, Work


class Replays:
    """A graph for each of a plan's rounds. It holds no collective, and touches only the round's own memory.

    The graphs are captured at a plan's second step, since many plans take only one. They also transform the stale
    directions of weights without a gradient, which nothing reads.
    """

    def __init__(self, rounds: Sequence[Round], warn_once: Callable[[str, str], None]) -> None:
        self._by_device: dict[torch.device, list[Round]] = {}
        for each in rounds:
            has_work = any(stack.directions.numel() for stack in each.stacks)
            if has_work and _cuda_graphs.has_graphs(each.vectors.device):
                self._by_device.setdefault(each.vectors.device, []).append(each)
        self._warn_once, self._has_stepped, self._precision = warn_once, False, ""
        self._replays: dict[Round, Callable[[], None]] = {}

    def begin_step(self) -> None:
        """Call this while the scratch holds nothing. A graph keeps the precision of products that it began with."""
        precision = torch.backends.cuda.matmul.fp32_precision if self._by_device else ""
        is_due, self._has_stepped = self._has_stepped and precision != self._precision, True
        if is_due and not any(map(memory.is_capturing, self._by_device)):
            self._precision, self._replays = precision, {}
            for device, rounds in self._by_device.items():
                with memory.waiting_allowed(device), _cuda_graphs.own_stream(device):
                    faults = list(map(partial(self._capture, _cuda_graphs.Pool(device)), rounds))
                for fault in filter(None, faults):
                    self._warn_once(fault, f"Taking the slower way of launching kernels one by one: {fault}.")

    def work_of(self, round: Round) -> Work:
        """A graph cannot be replayed while the whole step is being captured."""
        if round in self._replays and not memory.is_capturing(round.vectors.device):
            return lambda tensors: self._replays[round]()
        return round.transform

    def _capture(self, pool: _cuda_graphs.Pool, round: Round) -> str | None:
        """Keep the graph if its first replay gives the eager result, on random directions. Otherwise say why not."""
        touched = [round.vectors, *(stack.directions for stack in round.stacks)]

        def results(work: Callable[[], None]) -> list[torch.Tensor]:
            generator = torch.Generator(round.vectors.device).manual_seed(0)
            for index, tensor in enumerate(touched):
                tensor.uniform_(-1 if index else 0, 1, generator=generator)
            work()
            return touched

        try:
            eager = [tensor.clone() for tensor in results(round.transform)]
            replay = pool.capture(round.transform)
            if not all(map(torch.equal, results(replay), eager)):
                return "the replay of a CUDA graph did not give the same result"
        except RuntimeError as error:
            return f"a CUDA graph could not be captured ({error})"
        self._replays[round] = replay
        return None
