"""Joining the other ranks at the start of a run, and leaving at the end."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from longstride import _launcher
from longstride._launcher import Placement
from longstride.train.distributed import gpus, nodes
from longstride.train.distributed.cluster import Cluster, torch_xla
from longstride.train.distributed.failures import sharing_failures
from longstride.train.distributed.rendezvous import open_store
from longstride.train.support import gloo, signals
from longstride.train.support.errors import TrainingError

_CPU = torch.device("cpu")


@contextmanager
def join_ranks(device_name: str, timeout_seconds: float) -> Iterator[Cluster]:
    """Join the ranks that a launcher has started, or the caller's process group if it has one.

    A process that runs alone gets a cluster of one rank.
    """
    has_group = dist.is_available() and dist.is_initialized()
    placement = _placement_in_group() if has_group else _launcher.placement()
    uses_gpu = device_name == "cuda" or (device_name == "auto" and torch.cuda.is_available())
    if placement is None or placement.world_size == 1:
        yield Cluster(_only_device(device_name, uses_gpu, has_group))
        return
    if device_name == "xla":
        raise TrainingError(
            f'device = "xla" runs in one process. Leave out --nproc and {placement.launcher}.'
        )

    timeout = timedelta(seconds=timeout_seconds)
    gloo.wait_until_idle_at_exit()
    store = None if has_group else _meet(placement, timeout)
    try:
        with sharing_failures(store, placement.rank, placement.world_size):
            if uses_gpu:
                gpus.require_gpu(placement.local_world_size or 1)
            cluster, node = _connect(placement, store, "nccl" if uses_gpu else "gloo", timeout)
            if uses_gpu:
                selected = gpus.selected_by_caller() if has_group else None
                over_nccl = "cuda:gloo" not in dist.get_backend_config()
                cluster = replace(cluster, device=gpus.take_gpu(cluster, node, selected, over_nccl=over_nccl))
            if "OMP_NUM_THREADS" not in os.environ:
                # Unless the launcher has bound each rank to its own cores, every rank would use all the cores.
                share = max(1, (os.cpu_count() or 1) // cluster.local_world_size)
                torch.set_num_threads(min(torch.get_num_threads(), share))
            yield cluster
    finally:
        # After a failure, NCCL could wait here for a collective that will never finish.
        if not has_group and dist.is_initialized() and (not uses_gpu or sys.exception() is None):
            dist.destroy_process_group()


def _placement_in_group() -> Placement:
    """The caller's process group gives the rank and the world size. A launcher may know the rest."""
    launcher, rank, world_size = _launcher.placement(), dist.get_rank(), dist.get_world_size()
    name = "torchrun" if launcher is None else launcher.launcher
    return Placement(name, rank, world_size, *_launcher.place_on_node(rank, world_size))


def _only_device(name: str, uses_gpu: bool, has_group: bool) -> torch.device:
    if not uses_gpu:
        return torch_xla().device() if name == "xla" else _CPU
    gpus.require_gpu()
    index = (gpus.selected_by_caller() if has_group else None) or 0
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _meet(placement: Placement, timeout: timedelta) -> Any:
    """Wait for all the ranks, and return the store that they share."""
    try:
        with signals.fatal():
            return open_store(placement, timeout)
    except (ValueError, RuntimeError) as error:
        raise TrainingError(f"Cannot join the other {placement.world_size - 1} rank(s): {error}") from None


def _connect(
    placement: Placement, store: Any, backend: str, timeout: timedelta
) -> tuple[Cluster, nodes.Node]:
    """Make the process groups, and find the ranks' nodes. The cluster's device is the CPU for now.

    Without a store, the caller has made the default group. NCCL takes a GPU only at its first collective.
    """
    rank, world_size = placement.rank, placement.world_size
    if store is not None:
        with _explaining_failure_to_connect(backend):
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    with _explaining_failure_to_connect("gloo"):
        host_group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
        cluster = Cluster(_CPU, rank, world_size, host_group=host_group)
        node = nodes.node_of(rank, cluster.gather(nodes.own_host_info(placement)))
    return replace(cluster, local_rank=node.local_rank, local_world_size=node.local_world_size), node


@contextmanager
def _explaining_failure_to_connect(backend: str) -> Iterator[None]:
    try:
        with signals.fatal():
            yield
    except (ValueError, RuntimeError) as error:
        advice = ""
        if backend == "gloo":
            interface = os.environ.get("GLOO_SOCKET_IFNAME")
            advice = (
                " Jobs on GPUs need gloo too. Set GLOO_SOCKET_IFNAME on each node to a network interface that "
                f"the other nodes can reach, such as eth0. It is {repr(interface) if interface else 'not set'} here."
            )
        raise TrainingError(f"Cannot connect the ranks over {backend}.{advice} The cause: {error}") from None
