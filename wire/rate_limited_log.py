"""Rate-limits warnings about unauthenticated peers, so that they cannot fill the log."""

import logging
import time

REPEAT_INTERVAL_S = 10.0

log = logging.getLogger(__name__)


class RateLimitedLog:
    """Logs each text at most once in REPEAT_INTERVAL_S."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def warn(self, text: str, detail: object = None) -> None:
        """Logs a warning, unless the same text was logged recently.

        The text must come from a fixed set, since each one is remembered. Whatever varies goes in the detail.
        """
        if time.monotonic() >= self._quiet_until.get(text, 0):
            self._quiet_until[text] = time.monotonic() + REPEAT_INTERVAL_S
            log.warning("%s", text if detail is None else f"{text}: {detail}")
