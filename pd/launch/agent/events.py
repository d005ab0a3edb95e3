"""An agent's output: answers, log lines and pulses."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from pd.launch.agent.logs import LogFollower
from pd.launch.messages import HEARTBEAT_S, MARK, AgentEvent, encode

FOLLOW_S = 0.2
LAST_WORDS_S = 1.0


class EventWriter:
    """Pulses also make the host's TCP notice a launcher that has vanished."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._follower: LogFollower | None = None
        threading.Thread(target=self._keep_talking, daemon=True).start()

    def follow(self, folder: Path, past_bytes: int) -> None:
        with self._lock:
            self._follower = self._follower or LogFollower(folder, past_bytes)

    def answer(self, event: AgentEvent) -> None:
        """The log lines that led to it come first."""
        with self._lock:
            self._send_logs()
            self._send(event)

    def exit_stopped(self) -> NoReturn:
        """A launcher that is not reading cannot delay this for long."""
        speaker = threading.Thread(target=self.answer, args=[AgentEvent(kind="stopped")], daemon=True)
        speaker.start()
        speaker.join(LAST_WORDS_S)
        os._exit(0)

    def _keep_talking(self) -> NoReturn:
        while True:
            for _ in range(round(HEARTBEAT_S / FOLLOW_S)):
                time.sleep(FOLLOW_S)
                self._send_logs()
            self._send(AgentEvent(kind="pulse"))

    def _send_logs(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            for name, line in self._follower.new_lines() if self._follower else ():
                self._send(AgentEvent(kind="log", text=line, names=(name,)))

    def _send(self, event: AgentEvent) -> None:
        with self._lock, contextlib.suppress(OSError):
            sys.stdout.buffer.write(MARK + encode(event))
            sys.stdout.buffer.flush()
