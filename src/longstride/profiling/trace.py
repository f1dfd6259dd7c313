"""Reads torch's trace of one update: how long the rank waits for collectives, and what holds memory at the peak."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

DATA, PASSES, EXCHANGE, OPTIMIZER = "data", "forward and backward", "exchange", "optimizer"
LABEL = "longstride: "
"""In the trace, each phase has its name with this prefix."""

GATHERED, GRADIENTS, SCRATCH = "gathered weights", "gradients", "optimizer scratch"
ACTIVATIONS = "activations and batches"

Event = dict[str, Any]


class Spans:
    """The times that some events cover together, in microseconds."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __contains__(self, time: float) -> bool:
        index = bisect_right(self._starts, time) - 1
        return index >= 0 and time <= self._ends[index]

    def length(self) -> float:
        return sum(self._ends) - sum(self._starts)


class Allocation(NamedTuple):
    """`freed` is infinite for memory that outlasts the update."""

    address: int
    size: int
    made: float
    freed: float


class Trace:
    def __init__(self, events: list[Event], device: torch.device) -> None:
        self.is_on_gpu = device.type == "cuda"
        self._spans = [event for event in events if event.get("ph") == "X"]
        self.allocations = _allocations(events, self.is_on_gpu)

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Self:
        return cls(json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"], device)

    def seconds_waiting(self, phase: str) -> float:
        """The time in which a collective that began in this phase was under way, and nothing was computed."""
        within = Spans(self._named(LABEL + phase))
        if self.is_on_gpu:
            work = [event for event in self._spans if event.get("cat") in ("kernel", "gpu_memcpy")]
            collectives = [event for event in work if event["name"].startswith("nccl")]
            computing = [event for event in work if not event["name"].startswith("nccl")]
            # A kernel runs later than it is launched, and the launch tells its phase.
            launches: dict[Any, Any] = {
                event["args"].get("correlation"): event["ts"]
                for event in self._spans
                if event.get("cat") in ("cuda_runtime", "cuda_driver")
            }
            began: list[Any] = [
                launches.get(event["args"].get("correlation"), event["ts"]) for event in collectives
            ]
        else:
            collectives, computing = self._named("gloo:"), self._named("aten::")
            began = [event["ts"] for event in collectives]
            # A collective that an earlier phase has left in the background does not delay this phase.
            if not any(event["ts"] in within for event in self._named("c10d::", "_c10d_functional::")):
                return 0.0
        own = [event for event, time in zip(collectives, began, strict=True) if time in within]
        return (Spans(own + computing).length() - Spans(computing).length()) / 1e6

    def bytes_at_peak(self) -> Counter[str]:
        """The memory that the update itself has allocated, by holder, at its peak."""
        changes = [(each.made, each.size) for each in self.allocations]
        changes += [(each.freed, -each.size) for each in self.allocations]
        total = most = 0
        peak_time = 0.0
        for time, size in sorted(changes):
            if (total := total + size) > most:
                most, peak_time = total, time

        gathering = Spans(self._named("FSDP::all_gather"))
        stepping = Spans(self._named(LABEL + OPTIMIZER))
        accumulating = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
        reducing = Spans(self._named("FSDP::post_backward", accumulating, "c10d::"))
        held: Counter[str] = Counter()
        for _, size, made, freed in (
            each for each in self.allocations if each.made <= peak_time < each.freed
        ):
            # What memory is for shows in where it is allocated, and where it is freed.
            if made in gathering:
                held[GATHERED] += size
            elif made in stepping:
                held[SCRATCH] += size
            elif made in reducing or freed in reducing or freed in stepping:
                held[GRADIENTS] += size
            else:
                held[ACTIVATIONS] += size
        return held

    def _named(self, *prefixes: str) -> list[Event]:
        """The host's events whose names start like this."""
        on_host = (event for event in self._spans if event.get("cat") in ("cpu_op", "user_annotation"))
        return [event for event in on_host if event["name"].startswith(prefixes)]


def _allocations(events: list[Event], on_gpu: bool) -> list[Allocation]:
    alive: dict[int, Allocation] = {}
    ended = []
    for event in sorted(
        (each for each in events if each.get("name") == "[memory]"), key=lambda each: each["ts"]
    ):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        if (event["args"]["Device Type"] != 0) != on_gpu:
            continue
        if (former := alive.pop(address, None)) is not None:
            ended.append(former._replace(freed=event["ts"]))
        if size > 0:
            alive[address] = Allocation(address, size, event["ts"], float("inf"))
    return ended + list(alive.values())
