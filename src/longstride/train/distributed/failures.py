"""Ending all ranks, with the cause, when one rank fails.

Over gloo, the other ranks see a closed connection at their next collective. Over NCCL they see nothing until the
timeout, and srun and MPICH do not end them. So the rank that fails leaves its error in the store, and on every rank a
thread watches the store.
"""

import multiprocessing
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from longstride._messages import printable
from longstride.train.support.errors import Diverged, Interrupted, RankFailed, describe

_LOST_CONTACT = "Lost contact with another rank"
_POLL_SECONDS = 0.5
# After another rank has failed, a rank has this long to notice and to raise an exception by itself.
_GRACE_SECONDS = 10
# The store may end with any rank, so a rank waits up to this long for the other ranks to stop reading it.
_LINGER_SECONDS = 5


@contextmanager
def sharing_failures(store: Any, rank: int, world_size: int) -> Iterator[None]:
    """Tell the other ranks if the block fails, and end this process if it is stuck after another rank has failed.

    `store` is None in a caller's process group. The caller then decides when its processes end.
    """
    watch = None if store is None else _Watch(store, rank)
    readers = world_size if rank == 0 else 0
    try:
        yield
    except (Diverged, Interrupted, RankFailed):
        raise  # Every rank knows of these.
    except BaseException as error:
        if not _is_lost_contact(error):
            readers = world_size
            if watch is not None:
                watch.report(f"Rank {rank} failed: {describe(error)}")
            raise
        cause = f"{_LOST_CONTACT}: {error}"
        if watch is not None:
            cause = watch.report(cause)
        # If no rank has reported an error, a rank was probably killed, and that rank reads nothing more.
        readers = world_size - cause.startswith(_LOST_CONTACT)
        raise RankFailed(cause) from None
    finally:
        if watch is not None:
            watch.stop(readers)


def _is_lost_contact(error: BaseException) -> bool:
    # gloo raises a plain RuntimeError that starts with the path of its own source file.
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error))


class _Watch:
    """A thread that waits for the first cause of failure."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._cause: str | None = None
        self._is_stopped = threading.Event()
        # A connection serves one call at a time, and the main thread may be waiting in a call.
        self._thread = threading.Thread(target=self._run, args=(store.clone(),), daemon=True)
        self._thread.start()

    def report(self, cause: str) -> str:
        """Leave `cause` in the store unless a cause is there already, and return the first cause."""
        if self._cause is None:
            with suppress(RuntimeError):
                return self._store.compare_set("cause", "", printable(cause)).decode()
        return self._cause or cause

    def stop(self, readers: int) -> None:
        """Stop watching, and wait until this many ranks no longer need the store."""
        self._is_stopped.set()
        deadline = time.monotonic() + _LINGER_SECONDS
        self._thread.join(_LINGER_SECONDS)
        with suppress(RuntimeError):
            while readers > 1 and time.monotonic() < deadline and self._store.add("unwatched", 0) < readers:
                time.sleep(0.01)

    def _run(self, store: Any) -> None:
        # Losing the store is no failure. It ends with a launcher that is killed, and the ranks then save.
        with suppress(RuntimeError):
            while self._cause is None and not self._is_stopped.wait(_POLL_SECONDS):
                if store.check(["cause"]):
                    self._cause = store.get("cause").decode()
            store.add("unwatched", 1)
        if self._cause is not None and not self._is_stopped.wait(_GRACE_SECONDS):
            self._exit()

    def _exit(self) -> None:
        """No exception can reach a thread that waits for a GPU. The run's files are whole or absent at any time."""
        try:
            # Loader workers would keep the run's folder locked.
            for child in multiprocessing.active_children():
                child.kill()
            os.write(2, f"[rank {self._rank}] Error: {self._cause}\n".encode())
        finally:
            os._exit(1)
