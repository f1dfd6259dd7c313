"""Giving each rank a GPU of its own, and checking that NCCL can connect the GPUs of a node."""

import ctypes
import socket
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.nodes import Node
from longstride.train.support.errors import TrainingError

_SHOW_ALL_GPUS = (
    "Under srun, use --gpus-per-node in place of --gpus-per-task, or add --gres-flags=allow-task-sharing. "
    "A container needs access to all the GPUs that the job uses on its node."
)


class _View(NamedTuple):
    """The GPUs as one rank sees them.

    Attributes:
        uuids: By the GPU's index. Ranks that see different GPUs have the same index for different GPUs.
        selected: The index of the GPU that the caller has selected, or None.
    """

    uuids: list[str]
    selected: int | None


def require_gpu(processes: int = 1) -> None:
    if not torch.cuda.device_count():
        raise TrainingError(_too_few("This node", 0, processes))


def selected_by_caller() -> int | None:
    """The GPU that the owner of the process group has selected. GPU 0 is also current if nothing was selected."""
    bound = dist.group.WORLD.bound_device_id  # type: ignore[union-attr]
    return bound.index if bound is not None and bound.type == "cuda" else torch.cuda.current_device() or None


def take_gpu(cluster: Cluster, node: Node, selected: int | None, *, over_nccl: bool) -> torch.device:
    """Make this rank's GPU the current device. Every rank calls this, before any collective on GPUs."""
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    views = cluster.gather(_View(uuids, selected))
    if any(views[rank].selected is not None for rank in node.ranks_on_host):
        index = selected or 0
    else:
        # A launcher may show each rank only some of the node's GPUs, as `srun --gpus-per-task` does.
        index = node.gpu_index % len(uuids)
    taken = cluster.gather(uuids[index])
    on_host = {rank: taken[rank] for rank in node.ranks_on_host}
    with cluster.fail_on_all_ranks():
        _check_not_shared(cluster.rank, on_host, [views[rank] for rank in on_host], over_nccl)
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    if over_nccl and any(cluster.gather(not set(on_host.values()) <= set(uuids))):
        _try_nccl(device)
        if cluster.local_rank == 0 and (count := _count_in_driver()) is not None and count < len(on_host):
            warnings.warn(
                "The GPUs of this node's ranks are hidden from each other, so NCCL cannot use NVLink, and "
                f"training may be slower. {_SHOW_ALL_GPUS}",
                stacklevel=1,
            )
    return device


def _check_not_shared(rank: int, on_host: dict[int, str], views: list[_View], over_nccl: bool) -> None:
    sharers = [other for other, uuid in on_host.items() if uuid == on_host[rank]]
    if len(sharers) == 1:
        return
    host, usable = socket.gethostname(), len({uuid for view in views for uuid in view.uuids})
    shared = f"Ranks {sharers[0]} and {sharers[1]} have the same GPU on {host}."
    if not over_nccl:
        if rank == sharers[0]:
            warnings.warn(f"{shared} They share its memory and its time.", stacklevel=1)
    elif usable < len(on_host):
        raise TrainingError(_too_few(f"The node {host}", usable, len(on_host)))
    else:
        raise TrainingError(
            f"{shared} Each needs its own: check LOCAL_RANK, CUDA_VISIBLE_DEVICES and torch.cuda.set_device."
        )


def _too_few(node: str, gpus: int, processes: int) -> str:
    return (
        f"{node} has {gpus} usable GPU(s) for {processes} process(es). "
        'Each needs its own: run fewer, or set device = "cpu".'
    )


def _try_nccl(device: torch.device) -> None:
    """Some rank cannot see the GPU of another rank on its node. Only a collective shows whether NCCL can cope.

    CUDA_VISIBLE_DEVICES alone does no harm. If cgroups or containers hide the GPUs, NCCL may fail to map the other
    GPU's memory, depending on its version and on how the GPUs are connected.
    """
    try:
        dist.all_reduce(total := torch.ones((), device=device))
        total.item()
    except dist.DistBackendError as error:
        raise TrainingError(
            f"NCCL cannot connect the ranks, which cannot see each other's GPUs. {_SHOW_ALL_GPUS} "
            f"NCCL reported: {error}"
        ) from None


def _count_in_driver() -> int | None:
    """How many GPUs the driver shows this process, whatever CUDA_VISIBLE_DEVICES says. None if it cannot be asked."""
    try:
        nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
    except OSError:
        return None
    has_failed = nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return None if has_failed else count.value
