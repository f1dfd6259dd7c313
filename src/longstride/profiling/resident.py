"""The memory that a rank's tensors hold between updates, and so at the peak too."""

import gc
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from longstride import _torch
from longstride.profiling.trace import ACTIVATIONS, GATHERED, GRADIENTS, SCRATCH, Trace
from longstride.train.run import Run
from longstride.train.support import gloo
from longstride.train.support.trees import tensors_of

WEIGHTS, STATE, AVERAGE, OTHER = "weights and buffers", "optimizer state", "weight average", "other tensors"
_ORDER = (WEIGHTS, GATHERED, GRADIENTS, STATE, SCRATCH, AVERAGE, ACTIVATIONS, OTHER)


def storages(tensors: Iterable[Any], device: torch.device | None = None) -> dict[int, int]:
    """The bytes at each address that this rank's parts of the tensors lie in."""
    local = _torch.local_shards([each for each in tensors if issubclass(type(each), Tensor)])
    plain = (each for each in local if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided)
    memory = (each.untyped_storage() for each in plain if device in (None, each.device))
    return {each.data_ptr(): each.nbytes() for each in memory}


class Resident:
    """The bytes of the tensors that outlast an update. Every rank calls the constructor between two updates."""

    def __init__(self, run: Run) -> None:
        device, average = run.cluster.device, run.average
        copies = nn.ModuleList([] if average is None else [average.module, average.evaluated_module])
        tensors = {
            WEIGHTS: [*run.passes.task.parameters(), *run.passes.task.buffers()],
            STATE: tensors_of(list(run.updater.optimizer.state.values())),
            AVERAGE: [*copies.parameters(), *copies.buffers()],
        }
        self._held = Counter(
            {holder: sum(storages(each, device).values()) for holder, each in tensors.items()}
        )
        # The search must not meet a tensor that one of gloo's threads is freeing.
        run.cluster.sum([0.0])
        gloo.wait_until_idle()
        gc.collect()
        # A CPU has no allocator to ask, so only the tensors that Python knows of are seen there.
        self._seen = None if device.type == "cuda" else storages(gc.get_objects(), device)
        total = torch.cuda.memory_allocated(device) if self._seen is None else sum(self._seen.values())
        self._held[OTHER] = total - self._held.total()

    def bytes_at_peak(self, trace: Trace, gradients: dict[int, int]) -> dict[str, int]:
        """Add what the traced update has allocated. `gradients` are the `storages` of that update's gradients."""
        total, allocated = self._held + trace.bytes_at_peak(), {each.address for each in trace.allocations}
        for address in gradients.keys() - allocated:  # DDP keeps the memory of its buckets between updates.
            total[GRADIENTS] += gradients[address]
            if self._seen is None or address in self._seen:
                total[OTHER] -= gradients[address]
        return {holder: total[holder] for holder in _ORDER if total[holder] > 0}
