"""`--nproc` and `--jobs`: starting processes with `torch.multiprocessing`, and reporting for them."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from longstride.train.cluster import RankFailed
from longstride.train.errors import Interrupted, TrainingError
from longstride.train.signals import catch_stop_signals

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
# When one rank has failed, the others have this long to notice and end by themselves.
_GRACE_SECONDS = 5


def launch(work: Callable[[], T], nproc: int) -> T:
    """Run `work` on `nproc` ranks. Return rank 0's result, or raise the first cause of failure."""
    store = dist.TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False)
    # The variables that torchrun sets, so that the ranks have one way to find each other.
    environment = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return run_processes(
        work, [environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(n)) for n in range(nproc)]
    )


def run_processes(work: Callable[[], T], environments: list[dict[str, str]], noun: str = "Rank") -> T:
    """Run `work` once in each environment, with the cores shared out. If one process fails, all end."""
    nproc, threads = len(environments), torch.get_num_threads()
    threads = threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // nproc)
    outcomes = multiprocessing.get_context("spawn").SimpleQueue()
    received: list[Any] = []
    crash = None
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)

    with catch_stop_signals() as stop:
        ranks = start_processes(_rank, (work, environments, threads, outcomes), nproc, join=False)
        forwarded = finished = False
        try:
            while not finished:
                try:
                    finished = ranks.join(timeout=0.1, grace_period=_GRACE_SECONDS)
                except ProcessException as error:
                    crash, finished = error, True
                while not outcomes.empty():
                    received.append(outcomes.get())
                if stop.signal_number and not forwarded:
                    forwarded = True
                    for process in ranks.processes:
                        if process.is_alive():
                            with suppress(ProcessLookupError):
                                os.kill(process.pid, stop.signal_number)
        finally:
            for process in ranks.processes:
                process.kill()

    if crash is None:
        return received[0]
    causes = [error for error in received if isinstance(error, TrainingError)]
    for cause in causes:
        if not isinstance(cause, RankFailed):
            raise cause
    if stop.signal_number:
        name = signal.Signals(stop.signal_number).name
        raise Interrupted(f"Stopped by {name}, with nothing new to save.", stop.signal_number)
    if signal_name := getattr(crash, "signal_name", None):
        raise RankFailed(f"{noun} {crash.error_index} was killed by {signal_name}.")
    if causes and getattr(crash, "exit_code", None) == 1:
        raise causes[0]
    raise RankFailed(f"{noun} {crash.error_index} failed: {str(crash).strip()}")


def _rank(
    rank: int, work: Callable[[], Any], environments: list[dict[str, str]], threads: int, outcomes: Any
) -> None:
    # From here on torch has the kernel signal this process if the launcher dies. It may have already.
    parent = multiprocessing.parent_process()
    if parent is None or not parent.is_alive():
        return
    os.environ.update(environments[rank])
    torch.set_num_threads(threads)
    try:
        result = work()
    except TrainingError as error:
        outcomes.put(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if rank == 0:
        outcomes.put(result)
