"""Health means progress. A node that has work and gets nowhere dumps its stacks and exits."""

import faulthandler
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import NoReturn

LOOKS = 10
GIL_PATIENCE = 10
"""A thread that keeps the GIL stops the watchdog too. That is caught, after this many timeouts."""

LAST_WORDS_S = 0.5

log = logging.getLogger(__name__)


class InFlightJobs:
    """Jobs that were handed to other threads. The oldest one's number marks their progress."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: set[int] = set()

    def begin(self) -> int:
        self._open.add(number := next(self._numbers))
        return number

    def end(self, number: int) -> None:
        self._open.remove(number)

    def oldest(self) -> int | None:
        return min(self._open.copy(), default=None)


class ProgressCheck:
    """Counts looks and not seconds, so a process that was stopped and continued is not taken for stuck."""

    def __init__(self, mark: Callable[[], Hashable | None], timeouts: int = 1) -> None:
        """`mark` changes with any progress, and is None when there is nothing to do."""
        self.timeouts = timeouts
        self._mark = mark
        self._last: Hashable | None = None
        self._looks = 0

    def poll_stalled(self) -> bool:
        last, self._last = self._last, self._mark()
        self._looks = self._looks + 1 if last is not None and last == self._last else 0
        return self._looks >= self.timeouts * LOOKS


def start_watchdog(stalls: dict[str, ProgressCheck], timeout_s: float, last_words: Callable[[str], None]) -> None:
    def watch() -> NoReturn:
        while True:
            faulthandler.dump_traceback_later(GIL_PATIENCE * timeout_s, exit=True)
            time.sleep(timeout_s / LOOKS)
            for name in [name for name, stall in stalls.items() if stall.poll_stalled()]:
                cause = f"its {name} made no progress for {stalls[name].timeouts * timeout_s:g} s"
                log.error("exiting, as %s", cause)
                faulthandler.dump_traceback()
                last_words(cause)
                time.sleep(LAST_WORDS_S)
                os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
