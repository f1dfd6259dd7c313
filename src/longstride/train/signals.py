"""Turning SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# A launcher forwards the Ctrl-C that its ranks already got from the terminal.
_ECHO_SECONDS = 2


@dataclass
class StopRequest:
    signal_number: int = 0
    time: float = 0.0

    def receive(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self.time = signal_number, time.monotonic()
        elif signal_number == signal.SIGINT and time.monotonic() - self.time > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    # Python lets only the main thread handle signals.
    caught = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.receive) for number in caught}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
