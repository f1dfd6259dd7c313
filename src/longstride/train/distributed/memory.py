"""The most memory that a rank has held."""

import re
from pathlib import Path

import torch

from longstride.train.distributed.cluster import Cluster

_STATUS = Path("/proc/self/status")


class PeakMemory:
    """On a GPU this measures the memory of tensors. Elsewhere it measures the process's whole resident memory."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._bytes = cluster, 0
        if cluster.device.type == "cuda":  # A sweep takes many runs in one process.
            torch.cuda.reset_peak_memory_stats(cluster.device)

    def gather_gib(self) -> float:
        """Return the highest peak among the ranks. Every rank calls this, and does not wait for its device."""
        device = self._cluster.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_bytes()
        self._bytes = max(self._bytes, peak)  # Preparing a CUDA graph resets torch's peak.
        return round(self._cluster.maximum(self._bytes) / 2**30, 3)


def peak_resident_bytes() -> int:
    """On Linux, `getrusage` would give the peak of the process that started this process, if that was higher."""
    if _STATUS.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes())):
        return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes.
