"""Rate-limited warnings about peers that have proved nothing, so that they cannot fill the log."""

import logging
import time

REPEAT_INTERVAL_S = 10.0

log = logging.getLogger(__name__)


class RateLimitedLog:
    """Logs each text at most once in COMPLAINT_REPEAT_S."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def warn(self, text: str, detail: object = None) -> None:
        """The text must come from a fixed set. Whatever varies goes in the detail."""
        if time.monotonic() >= self._quiet_until.get(text, 0):
            self._quiet_until[text] = time.monotonic() + REPEAT_INTERVAL_S
            log.warning("%s", text if detail is None else f"{text}: {detail}")
