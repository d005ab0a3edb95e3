"""Holds the launcher's end of the ssh connection to one host's agent."""

import asyncio
import contextlib
import time
from subprocess import PIPE

from pd.errors import StartupError
from pd.launch.cluster_file import HostPlan
from pd.launch.console import say
from pd.launch.messages import AGENT_COMMANDS, AGENT_EVENTS, AgentCommand, AgentEvent, OpenSession
from pd.launch.ssh import cannot_run_ssh
from wire.channel import AsyncChannel

SILENCE_S = 60.0
"""An agent that owes a reply and sends no heartbeat for this long is given up."""

REPLY_WAIT_S = 300.0
LEAVE_WAIT_S = 20.0
MAX_LINE_BYTES = 2**20
_NOT_RUNNABLE = (126, 127)  # a shell's statuses
_SSH_FAILED = 255


class AgentSession:
    """Runs ssh to one host, and sends commands to the agent at its far end, one at a time.

    When its input ends, the agent stops the members that it launched and has not detached. That happens even if the
    launcher is killed, since the kernel then closes the pipe. ssh runs on three pipes and not as a `ChildProcess`,
    since it relays the agent's output and writes errors of its own.
    """

    def __init__(self, host: HostPlan) -> None:
        self.host = host
        self.version = ""
        self.running: tuple[str, ...] = ()
        self.was_stopped = False
        self._ssh: asyncio.subprocess.Process | None = None
        self._replies: asyncio.Queue[AgentEvent] = asyncio.Queue(maxsize=1)
        self._last_event_at = 0.0
        self._last_stderr_line = ""
        self._channel: AsyncChannel[AgentEvent, AgentCommand]
        self._reader: asyncio.Task[str]

    async def open(self, cluster: str) -> None:
        """Logs in, and learns the agent's version and which members are running."""
        login = self.host.login
        try:
            self._ssh = await asyncio.create_subprocess_exec(
                *login.command(),
                cwd=login.directory,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                limit=MAX_LINE_BYTES,
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which then waits for the hosts.
            )
        except OSError as error:
            raise cannot_run_ssh(error) from error
        assert self._ssh.stdout is not None and self._ssh.stdin is not None
        self._channel = AsyncChannel(AGENT_EVENTS, AGENT_COMMANDS, self._ssh.stdout, self._ssh.stdin)
        self._reader = asyncio.create_task(self._read(self._ssh))
        self.version = (await self._wait_for_reply(SILENCE_S)).text
        self.running = (await self.request(OpenSession(cluster=cluster, host=self.host.name))).names

    async def request(self, command: AgentCommand, wait_s: float = REPLY_WAIT_S) -> AgentEvent:
        """Sends a command, and returns its reply. Raises StartupError for a failure, a timeout or a lost connection."""
        if not self._reader.done():
            self._channel.send(command)
        return await self._wait_for_reply(wait_s)

    async def wait_for_end(self) -> str:
        """Waits until the connection has ended, and returns why."""
        return await asyncio.shield(self._reader)

    async def close(self) -> None:
        """Ends the agent's input, waits for it to clean up, and then ends ssh."""
        if self._ssh is None or self._ssh.stdin is None:
            return
        self._ssh.stdin.close()
        if self.version:
            await asyncio.wait([self._reader], timeout=LEAVE_WAIT_S)
            if not self._reader.done():
                say(f"{self.host.name}: has not confirmed that it is done; `--stop` makes sure that nothing runs")
        with contextlib.suppress(ProcessLookupError):
            self._ssh.terminate()
        await asyncio.wait([self._reader], timeout=1)

    def failure(self, cause: str) -> StartupError:
        """Returns an error that names this host."""
        return StartupError(f"{self.host.name}: {cause}")

    async def _wait_for_reply(self, wait_s: float) -> AgentEvent:
        """Waits up to `wait_s` for the next reply, but only for as long as the agent's heartbeats keep coming."""
        sent_at = self._last_event_at = time.monotonic()
        reply = asyncio.ensure_future(self._replies.get())
        try:
            while not reply.done():
                if self._reader.done() and self._replies.empty():
                    raise self.failure(self._reader.result())
                if time.monotonic() > min(self._last_event_at + SILENCE_S, sent_at + wait_s):
                    raise self.failure(f"gave no answer in {time.monotonic() - sent_at:.0f} s")
                await asyncio.wait([reply, self._reader], timeout=1, return_when=asyncio.FIRST_COMPLETED)
        finally:
            reply.cancel()

        if reply.result().kind == "failed":
            raise self.failure(reply.result().text)
        return reply.result()

    async def _read(self, ssh: asyncio.subprocess.Process) -> str:
        """Reads ssh's output until it exits, and returns why it did, with a remedy if the login failed."""
        assert ssh.stderr is not None
        await asyncio.gather(self._read_events(), self._read_stderr(ssh.stderr))
        status = await ssh.wait()
        if self.was_stopped:
            return "was stopped from elsewhere"
        cause = self._last_stderr_line or f"ssh ended with status {status}"
        if status in _NOT_RUNNABLE and not self.version:
            return f"{cause}; install pd there, and give its path with the key `pd`"
        if status == _SSH_FAILED and not self.version:
            return f"{cause.rstrip('.')}; ssh must log in there without asking for a password or about the host key"
        return cause

    async def _read_events(self) -> None:
        async for event in self._channel.messages():
            self._last_event_at = time.monotonic()
            if event.kind == "log":
                say(f"{event.names[0]} | {event.text}")
            elif event.kind == "stopped":
                self.was_stopped = True
            elif event.kind != "pulse" and self._replies.empty():
                self._last_stderr_line = ""
                self._replies.put_nowait(event)

    async def _read_stderr(self, stream: asyncio.StreamReader) -> None:
        while not stream.at_eof():
            try:
                line = await stream.readline()
            except ValueError:  # A line over the limit is dropped.
                continue
            if text := line.decode(errors="replace").strip():
                self._last_stderr_line = text
                say(f"{self.host.name} | {text}")
