"""Ctrl-C, held back until a step is whole."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self


class Interrupts:
    """While it is entered, Ctrl-C raises only when `may_stop(presses)` says so, or in `check`.

    A program that handles the signal itself is left alone.
    """

    def __init__(self, may_stop: Callable[[int], bool]) -> None:
        self._may_stop, self._presses = may_stop, 0

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if error_type is None:
            self.check()

    def check(self) -> None:
        if self._presses:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._presses += 1
        if self._may_stop(self._presses):
            raise KeyboardInterrupt
