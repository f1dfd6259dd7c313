"""Stop signals, which the command obeys at any moment.

Most of the time it ends at once, since its files are whole or absent. Work that has something to save first
runs inside `deferred`, and looks at the request when it can.

Python runs a handler only when the main thread is back in the interpreter, and the exception that a handler
raises can be swallowed by whatever it interrupts. So the command leaves the ending to a thread of its own.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]

# A launcher forwards the Ctrl-C that its ranks already got from the terminal.
_ECHO_SECONDS = 2


class Stopped(Exception):
    """A signal has stopped the work."""

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@dataclass
class StopRequest:
    """The first stop signal that has come, or 0."""

    signal_number: int = 0
    time: float = 0.0

    def note(self, signal_number: int, frame: Any = None) -> None:
        if not self.signal_number:
            self.signal_number, self.time = signal_number, time.monotonic()

    def is_insistent(self, signal_number: int) -> bool:
        """Whether a signal that has been noted is a second Ctrl-C, which does not wait for a save."""
        return signal_number == signal.SIGINT and time.monotonic() - self.time > _ECHO_SECONDS


def stopped_by(signal_number: int) -> str:
    return f"Stopped by {signal.Signals(signal_number).name}"


class _Listener:
    """Takes the stop signals for the rest of a process's life."""

    def __init__(self, quiet: bool) -> None:
        self.request, self.deferrals, self.lock, self._quiet = StopRequest(), 0, threading.Lock(), quiet
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, self.request.note)
        threading.Thread(target=self._watch, name="longstride-signals", daemon=True).start()

    def _watch(self) -> None:
        while True:
            (number,) = self._reader.recv(1)
            if number in STOP_SIGNALS:
                with self.lock:
                    self.request.note(number)
                    if not self.deferrals or self.request.is_insistent(number):
                        self._end(number)

    def _end(self, number: int) -> None:
        try:
            # Loader workers ignore stop signals, and would hold the run's folder for some seconds more.
            if multiprocessing := sys.modules.get("multiprocessing"):
                for child in multiprocessing.active_children():
                    child.kill()
            if not self._quiet:
                os.write(2, f"{stopped_by(number)}.\n".encode())
        finally:
            os._exit(128 + number)


_listener: _Listener | None = None


def listen(*, quiet: bool = False) -> None:
    """From now on, end this process at a stop signal, unless that is deferred."""
    global _listener
    if _listener is None and threading.current_thread() is threading.main_thread():
        _listener = _Listener(quiet)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forget_listener)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def listen_if_command() -> None:
    """Call `listen` if this process is the `longstride` command, and not a program that uses the library."""
    arguments = sys.argv or [""]
    # While Python looks for the module of `python -m NAME`, it hides the name behind "-m".
    program = sys.orig_argv[-len(arguments)] if arguments[0] == "-m" else os.path.basename(arguments[0])
    if program in ("longstride", "longstride.exe") and "--multiprocessing-fork" not in sys.orig_argv:
        listen()


def _forget_listener() -> None:
    """A forked child has no listening thread, and must not pass its own signals on to its parent's."""
    global _listener
    if _listener is not None:
        _listener = None
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def deferred(error: type[Stopped] = Stopped) -> Iterator[StopRequest]:
    """Turn stop signals into a request. If the block ends without an exception all the same, raise `error`."""
    with _noted_here() if _listener is None else _noted_by(_listener) as request:
        yield request
    if request.signal_number:
        raise error(f"{stopped_by(request.signal_number)}.", request.signal_number)


@contextmanager
def _noted_by(listener: _Listener) -> Iterator[StopRequest]:
    with listener.lock:
        listener.deferrals += 1
    try:
        yield listener.request
    finally:
        with listener.lock:
            # After a request the process is on its way out, and an echo of the signal must not cut that short.
            listener.deferrals -= not listener.request.signal_number


@contextmanager
def _noted_here() -> Iterator[StopRequest]:
    """Inside somebody else's program, the handlers are only borrowed."""
    request = StopRequest()

    def handle(number: int, frame: Any) -> None:
        request.note(number)
        if request.is_insistent(number):
            raise KeyboardInterrupt

    # Python lets only the main thread handle signals.
    caught = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, handle) for number in caught}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def held_back_from_children() -> Iterator[None]:
    """Processes started in this block get no stop signal until they `listen`, so none ends them half started."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
