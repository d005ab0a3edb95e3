"""Ends a node that has work and makes no progress, after dumping its stacks, so that it can be restarted."""

import faulthandler
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import NoReturn

POLLS_PER_TIMEOUT = 10
GIL_TIMEOUTS = 10
"""A thread that keeps the GIL stops the watchdog too. faulthandler then ends the process, after this many timeouts."""

EXIT_NOTICE_WAIT_S = 0.5

log = logging.getLogger(__name__)


class InFlightJobs:
    """Numbers the jobs that were handed to other threads. The oldest unfinished one's number shows their progress."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: set[int] = set()

    def begin(self) -> int:
        number = next(self._numbers)
        self._open.add(number)
        return number

    def end(self, number: int) -> None:
        self._open.remove(number)

    def oldest(self) -> int | None:
        """Returns the number of the oldest unfinished job, or None if there is none. Any thread may call it."""
        return min(self._open.copy(), default=None)


class ProgressCheck:
    """Detects that one part of a node has stalled.

    It counts polls and not seconds, so a process that was stopped and continued is not taken for stuck.
    """

    def __init__(self, read_progress: Callable[[], Hashable | None], timeouts: int = 1) -> None:
        """Takes a function whose value changes with any progress, and is None when there is nothing to do."""
        self.timeouts = timeouts
        self._read_progress = read_progress
        self._last: Hashable | None = None
        self._unchanged_polls = 0

    def poll_stalled(self) -> bool:
        """Reads the progress once. Returns True if there was work and no progress for `timeouts` whole timeouts."""
        last = self._last
        self._last = self._read_progress()
        is_unchanged = last is not None and last == self._last
        self._unchanged_polls = self._unchanged_polls + 1 if is_unchanged else 0
        return self._unchanged_polls >= self.timeouts * POLLS_PER_TIMEOUT


def start_watchdog(checks: dict[str, ProgressCheck], timeout_s: float, send_exit_notice: Callable[[str], None]) -> None:
    """Starts a thread that polls the named checks. At a stall it gives the cause to `send_exit_notice`, and exits."""

    def watch() -> NoReturn:
        while True:
            faulthandler.dump_traceback_later(GIL_TIMEOUTS * timeout_s, exit=True)
            time.sleep(timeout_s / POLLS_PER_TIMEOUT)
            for name in [name for name, check in checks.items() if check.poll_stalled()]:
                cause = f"its {name} made no progress for {checks[name].timeouts * timeout_s:g} s"
                log.error("exiting, as %s", cause)
                faulthandler.dump_traceback()
                send_exit_notice(cause)
                time.sleep(EXIT_NOTICE_WAIT_S)
                os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
