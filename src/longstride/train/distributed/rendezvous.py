"""How the ranks of a job find each other, at its start and after each restart."""

import os
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from longstride._launcher import Placement
from longstride.train.support.errors import TrainingError

_POLL_SECONDS = 0.01


def open_store(placement: Placement, timeout: timedelta) -> Any:
    """A store that all ranks share, and that holds no key of an earlier attempt."""
    for variable, default, value in (
        ("MASTER_ADDR", placement.address, "the address of rank 0's host"),
        ("MASTER_PORT", placement.port, "a port that no other job uses on rank 0's host"),
    ):
        if default is None and variable not in os.environ:
            raise TrainingError(
                f"{placement.launcher} has started {placement.world_size} ranks, but they do not know where to "
                f"meet. Set {variable} for all of them, to {value}."
            )
        os.environ.setdefault(variable, str(default))
    store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.world_size, timeout=timeout))
    store = dist.PrefixStore("longstride", store)
    is_main = placement.rank == 0
    if placement.job is not None and os.environ["MASTER_PORT"] == str(placement.port):
        _check_job(store, placement.job, is_main)
    attempt = _hand_out_attempt(store, placement.world_size, timeout) if is_main else _ask_for_attempt(store)
    return dist.PrefixStore(f"attempt/{attempt}", store)


def _check_job(store: Any, job: str, is_main: bool) -> None:
    """Two jobs may get the same default port by chance. A rank must then stay out of the other job."""
    if is_main:
        store.set("job", job)
    elif store.get("job").decode() != job:
        raise TrainingError(
            f"Another job uses port {os.environ['MASTER_PORT']}. Set MASTER_PORT to a free port."
        )


def _hand_out_attempt(store: Any, world_size: int, timeout: timedelta) -> int:
    """Number this attempt, and tell the number to each rank that asks.

    torchrun keeps its store across restarts, so a key with a fixed name may be left from an earlier attempt.
    torchrun's count of restarts cannot name the attempt, since a node that has been replaced counts from 0.
    So each rank draws a new ticket number, and waits for rank 0 to answer that ticket.
    """
    attempt, answered, deadline = store.add("attempts", 1), 0, time.monotonic() + timeout.total_seconds()
    while (joined := store.add(f"joined/{attempt}", 0)) < world_size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {joined} came within {timeout.total_seconds():g} s")
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer/{ticket}", str(attempt))
        answered = drawn
        time.sleep(_POLL_SECONDS)
    return attempt


def _ask_for_attempt(store: Any) -> int:
    attempt = int(store.get(f"answer/{store.add('tickets', 1)}"))
    store.add(f"joined/{attempt}", 1)
    return attempt
