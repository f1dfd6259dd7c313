"""Waiting for gloo's threads to leave Python alone, before a fork and before the interpreter ends.

A collective returns before its thread has let go of the tensors, and that thread needs the GIL to do so.
If the interpreter ends meanwhile, the process aborts. If it forks, a child on Python 3.11 can deadlock.
`destroy_process_group` is no help: the threads live while DDP or a device mesh refers to the group.
"""

import atexit
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_THREAD_NAME = "pt_gloo_runloop"
# Several of the interpreter's switch intervals, at each of which a thread that waits for the GIL wakes.
_QUIET_SECONDS = 0.02
# A caller's own collective may keep a thread busy for good.
_PATIENCE_SECONDS = 10


def settle() -> None:
    """Return once gloo's threads have slept through a pause. Where they cannot be seen, only pause."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    before = _threads()
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        after = _threads()
        if after == before and all(state == "S" for state, _ in after.values()):
            return
        before = after


@cache
def settle_at_exit() -> None:
    atexit.register(settle)


def _threads() -> dict[str, tuple[str, str]]:
    """Each gloo thread's state, and how often it has gone to sleep, as Linux reports them."""
    threads = {}
    for path in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError, KeyError):  # The thread has ended, or this kernel keeps no count.
            status = dict(line.partition(":\t")[::2] for line in path.read_text("latin-1").splitlines())
            if status["Name"] == _THREAD_NAME:
                threads[path.parent.name] = (status["State"][0], status["voluntary_ctxt_switches"])
    return threads
