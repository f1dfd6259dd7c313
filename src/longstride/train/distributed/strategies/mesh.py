"""Divides the ranks into the groups within which weights are sharded. Between the groups they are replicated."""

import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from longstride.train.distributed.cluster import Cluster
from longstride.train.support.errors import TrainingError

Place = tuple[str, int]
"""A rank's host name and its local rank."""


def build_mesh(cluster: Cluster, shard_size: int | str | None, timeout: timedelta) -> DeviceMesh:
    """The mesh's last dimension shards. Every rank calls this."""
    places = zip(cluster.gather(socket.gethostname()), cluster.gather_local_ranks(), strict=True)
    groups = shard_groups(list(places), shard_size)
    if len(groups) == 1:
        return init_device_mesh(cluster.device.type, (cluster.world_size,))
    # The process groups that a mesh makes by itself would not have the recipe's timeout.
    replicas = [sorted(ranks) for ranks in zip(*groups, strict=True)]
    own: Any = [dist.new_subgroups_by_enumeration(each, timeout)[0] for each in (replicas, groups)]
    return DeviceMesh.from_group(own, cluster.device.type, groups, mesh_dim_names=("replicate", "shard"))


def shard_groups(places: Sequence[Place], shard_size: int | str | None) -> list[list[int]]:
    """A group's ranks lie on as few nodes as possible, also where a scheduler has dealt ranks to the nodes in turn."""
    nodes, world_size = _ranks_by_node(places), len(places)
    if isinstance(shard_size, str):
        if len(sizes := sorted(set(map(len, nodes)))) > 1:
            raise TrainingError(
                f'shard_size = "node" needs the same number of ranks on every node, but one node has {sizes[0]} and '
                f"another has {sizes[-1]}. Give shard_size as a number."
            )
        return nodes
    size = min(shard_size or world_size, world_size)
    if world_size % size:
        raise TrainingError(
            f"shard_size is {size}, which does not divide the {world_size} ranks into groups."
        )
    ranks = [rank for node in nodes for rank in node]
    return [sorted(ranks[start : start + size]) for start in range(0, world_size, size)]


def _ranks_by_node(places: Sequence[Place]) -> list[list[int]]:
    """Containers may share a host name. A place that occurs again then belongs to another node."""
    nodes: dict[tuple[str, int], list[int]] = defaultdict(list)
    occurrences: Counter[Place] = Counter()
    for rank, place in enumerate(places):
        nodes[place[0], occurrences[place]].append(rank)
        occurrences[place] += 1
    return list(nodes.values())
