"""Which ranks share a node. Launchers usually tell, and otherwise the ranks compare their hosts."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from longstride._launcher import Placement


class HostInfo(NamedTuple):
    """What a rank knows of its node before it has met the other ranks.

    Attributes:
        local_rank, local_world_size: What a launcher has said, or None.
    """

    host: str
    boot_id: str
    local_rank: int | None
    local_world_size: int | None


class Node(NamedTuple):
    """A rank's place on its node.

    Attributes:
        gpu_index: The GPU that the rank takes by default. A user may have chosen it with LOCAL_RANK.
        ranks_on_host: The ranks on the same machine, which several launchers may have divided into nodes.
    """

    local_rank: int
    local_world_size: int
    gpu_index: int
    ranks_on_host: list[int]


def own_host_info(placement: Placement) -> HostInfo:
    boot_id = ""
    with suppress(OSError):  # Machines that were cloned from one image may have the same host name.
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return HostInfo(socket.gethostname(), boot_id, placement.local_rank, placement.local_world_size)


def node_of(rank: int, infos: list[HostInfo]) -> Node:
    """`infos` has an entry for every rank. What the launchers say holds only if they have said it to every rank."""
    own = infos[rank]
    on_host = [
        other for other, info in enumerate(infos) if (info.host, info.boot_id) == (own.host, own.boot_id)
    ]
    by_order = on_host.index(rank)
    given = [info.local_rank for info in infos if info.local_rank is not None]
    if len(given) < len(infos):
        return Node(by_order, len(on_host), by_order, on_host)
    sizes = [info.local_world_size or 0 for info in infos]
    if all(local_rank < size for local_rank, size in zip(given, sizes, strict=True)):
        return Node(given[rank], sizes[rank], given[rank], on_host)
    # LOCAL_RANK may only name a GPU. It is 0 everywhere if a script shows each rank its own GPU.
    is_numbering = sorted(given[other] for other in on_host) == list(range(len(on_host)))
    return Node(given[rank] if is_numbering else by_order, len(on_host), given[rank], on_host)
