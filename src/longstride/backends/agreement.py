"""Keeps the ranks of a job on one back end. Back ends round differently, so replicas on two would drift apart.

A collective would hang unless every rank stepped an optimizer like this one. So the ranks compare notes through the
job's store, where nobody waits. The first rank to decide on a subject decides for all.
"""

import torch.distributed as dist

_FUSED = "fused"


def is_needed() -> bool:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    # Other kinds of process group may have no real store.
    return any(name in dist.get_backend_config() for name in ("gloo", "nccl"))


def propose(subject: str, obstacle: str | None) -> str | None:
    """Why no rank is to use the fused kernels for `subject`, or None if all are to."""
    assert dist.group.WORLD is not None
    own = _FUSED if obstacle is None else f"on rank {dist.get_rank()}, {obstacle}"
    decided = dist.group.WORLD.get_group_store().compare_set(f"longstride/{subject}", "", own).decode()
    return None if decided == _FUSED else decided


def agreed(subject: str, obstacle: str | None) -> str | None:
    """This rank's `obstacle`, or another rank's. Raises if this rank has one too late for the others to follow."""
    decided = propose(subject, obstacle)
    if obstacle is not None and decided is None:
        raise RuntimeError(
            f"Rank {dist.get_rank()} cannot use the fused kernels that another rank already uses: {obstacle}. The "
            "ranks would round differently, and their weights would drift apart. Repair this rank, or give every "
            "rank backend='portable'."
        )
    return obstacle or decided
