"""Ctrl-C, taken between steps, so that the fit so far is whole."""

import signal
import threading
import time
from typing import Any, Self


class Interrupts:
    """Inside, an interrupt waits for the next `check` while there is a fit to lose.

    A second one does not wait. JAX may swallow an exception that reaches it at the
    wrong moment, or raise another in its place, so the request is also remembered.
    """

    def __init__(self) -> None:
        self.requested = self.patient = self.installed = False
        self.holding = False  # Whether the fit of an earlier sub-model would be lost.
        self.checked, self.interval = time.monotonic(), 0.0

    def __enter__(self) -> Self:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self.installed = True
            signal.signal(signal.SIGINT, self.handle)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.requested and isinstance(error, Exception):
            raise KeyboardInterrupt from error

    def handle(self, *_: Any) -> None:
        again, self.requested = self.requested, True
        if again or not (self.patient or self.holding):
            raise KeyboardInterrupt

    def check_unless_holding(self) -> bool:
        """Before a first step, which a later sub-model must take to be returned."""
        return not self.holding and self.check()

    def check(self) -> bool:
        """Raise a waiting interrupt, and note the time since the last check."""
        before, self.checked = self.checked, time.monotonic()
        self.interval = self.checked - before
        if self.requested:
            raise KeyboardInterrupt
        return False
