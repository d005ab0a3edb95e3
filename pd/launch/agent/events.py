"""Writes an agent's events to the launcher: replies, log lines and heartbeats."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import NoReturn

from pd.launch.agent.logs import LogFollower
from pd.launch.messages import HEARTBEAT_S, AgentCommand, AgentEvent
from wire.channel import Channel

LOG_POLL_S = 0.2
EXIT_NOTICE_WAIT_S = 1.0


class EventWriter:
    """Sends events from any thread, and has a thread of its own for log lines and heartbeats.

    The heartbeats also make the host's TCP notice a launcher that has vanished.
    """

    def __init__(self, launcher: Channel[AgentCommand, AgentEvent]) -> None:
        self._launcher = launcher
        self._lock = threading.RLock()
        self._follower: LogFollower | None = None
        threading.Thread(target=self._send_periodically, daemon=True).start()

    def follow_logs(self, directory: Path, past_bytes: int) -> None:
        """Starts forwarding the members' logs, from `past_bytes` before their ends. Only the first call counts."""
        with self._lock:
            self._follower = self._follower or LogFollower(directory, past_bytes)

    def reply(self, event: AgentEvent) -> None:
        """Sends the reply to a command, after the log lines that led to it."""
        with self._lock:
            self._send_logs()
            self._send(event)

    def exit_stopped(self) -> NoReturn:
        """Tells the launcher that this agent was stopped, and exits.

        It waits at most EXIT_NOTICE_WAIT_S for the message to be sent.
        """
        sender = threading.Thread(target=self.reply, args=[AgentEvent(kind="stopped")], daemon=True)
        sender.start()
        sender.join(EXIT_NOTICE_WAIT_S)
        os._exit(0)

    def _send_periodically(self) -> NoReturn:
        while True:
            for _ in range(round(HEARTBEAT_S / LOG_POLL_S)):
                time.sleep(LOG_POLL_S)
                self._send_logs()
            self._send(AgentEvent(kind="pulse"))

    def _send_logs(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._follower is not None:
                for name, line in self._follower.new_lines():
                    self._send(AgentEvent(kind="log", text=line, names=(name,)))

    def _send(self, event: AgentEvent) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._launcher.send(event)
