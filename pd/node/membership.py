"""A node's side of the control protocol: Hello, heartbeats, drains, and passing the routers' commands to its role.

The node repeats its Hello to a router until that router replies Welcome, and then sends it heartbeats instead. A router
that no longer knows the node says UnknownNode, and the node starts again with Hello. This module does no I/O.
"""

import itertools
import logging
from collections.abc import Callable

from pd.core.page_pool import PagePool
from pd.errors import StartupError
from pd.node.hints import HintStream
from pd.node.role import NodeRole
from wire.messages import (
    CompressPrompt,
    ControlMessage,
    FromNode,
    Goodbye,
    Heartbeat,
    Hello,
    MessageRefused,
    Prefill,
    Reason,
    Release,
    RequestDeclined,
    Reserve,
    RouterHeartbeat,
    UnknownNode,
    Welcome,
)

log = logging.getLogger(__name__)


class Membership:
    """Tracks which routers this node has joined, and handles their messages. Routers are known by their address."""

    def __init__(self, hello: Hello, role: NodeRole, pool: PagePool, send: Callable[[str, FromNode], None]) -> None:
        self.joined: set[str] = set()
        self.has_joined = False
        """Whether any router has ever been ready to give this node work."""

        self.is_draining = False
        self._hello = hello
        self._role = role
        self._pool = pool
        self._routers: list[str] = []
        self._send = send
        self._refusals: dict[str, str] = {}  # the latest of each router, so that it is logged once
        self._validating: set[str] = set()  # the routers that have yet to validate this node's KV (vLLM only)
        # Prefix hints are the cached page hashes that a node reports, like vLLM's KV events.
        self._hints: dict[str, HintStream] = {}  # by router, from its Welcome on
        self._hint_epochs = itertools.count(1)

    @property
    def is_drained(self) -> bool:
        return self.is_draining and not any(self._role.attempts(router) for router in self._routers)

    @property
    def health(self) -> str:
        """The status that /health reports."""
        if self.is_draining:
            return "draining"
        if not self.joined:
            return "no router"
        return "ok" if self.joined - self._validating else "being checked"

    def add_router(self, router: str) -> None:
        self._routers.append(router)

    def remove_router(self, router: str) -> None:
        """Forgets a router. Its leases are left to expire."""
        self._routers.remove(router)
        self._validating.discard(router)
        self.joined.discard(router)
        self._refusals.pop(router, None)
        self._hints.pop(router, None)

    def drain(self) -> None:
        """Declines new requests from now on, and asks every router to migrate those that are here."""
        if not self.is_draining:
            log.info("draining")
            self.is_draining = True
            self.send_heartbeats()

    def say_goodbye(self, detail: str, *, drained: bool) -> None:
        """Sends Goodbye and then nothing more, or the node could join again in the moment before it exits."""
        for router in self._routers:
            self._send(router, Goodbye(detail=detail, drained=drained))
        self._send = lambda router, message: None

    def receive(self, router: str, message: ControlMessage) -> None:
        """Handles one message from a router. This is where a request enters the node."""
        match message:
            case Reserve() | Prefill() if self.is_draining:
                declined = RequestDeclined(attempt=message.attempt, reason=Reason.BUSY, detail="the node is draining")
                self._send(router, declined)
            case Reserve() | Prefill():
                self._role.on_request(router, message)
            case CompressPrompt():
                self._role.on_compress_prompt(router, message)
            case Release():
                self._role.release(message.attempt)
            case RouterHeartbeat():
                for attempt in message.attempts:
                    self._role.renew(attempt)
                if router in self.joined:
                    self._set_validating(router, message.checking)
                    if message.resend_hints == self._hints[router].epoch:
                        self._restart_hints(router)
                if message.drain:
                    self.drain()
            case Welcome():
                self.joined.add(router)
                self._set_validating(router, self._hello.check_tokens > 0)
                self._refusals.pop(router, None)
                self._restart_hints(router)
            case UnknownNode():
                self.joined.discard(router)
                self._send(router, self._hello)
            case MessageRefused():
                self._on_refused(router, message.detail)

    def send_heartbeats(self) -> None:
        """Sends a heartbeat to each router that this node has joined, and Hello to the others."""
        self._collect_hints()
        for router in self._routers:
            if router in self.joined:
                self._send_heartbeat(router)
            else:
                self._send(router, self._hello)

    def _collect_hints(self) -> None:
        added, evicted = self._pool.take_kv_events()
        for router in self.joined & self._hints.keys():
            self._hints[router].record(added, evicted)

    def _restart_hints(self, router: str) -> None:
        """Starts a new epoch of prefix hints for the router, which begins with every cached page's hash."""
        self._collect_hints()  # The list includes these changes, so the new epoch must not get them again.
        self._hints[router] = HintStream(next(self._hint_epochs), self._pool.known_hashes())
        self._send_heartbeat(router)

    def _send_heartbeat(self, router: str) -> None:
        hints = self._hints[router]
        batch = hints.next_batch()
        heartbeat = Heartbeat(
            stats=self._role.stats(),
            attempts=self._role.attempts(router),
            hint_epoch=hints.epoch,
            hint_sequence=batch.sequence,
            prefixes_added=batch.added,
            prefixes_evicted=batch.evicted,
            draining=self.is_draining,
        )
        self._send(router, heartbeat)

    def _set_validating(self, router: str, is_validating: bool) -> None:
        if is_validating:
            self._validating.add(router)
        else:
            self._validating.discard(router)
            self.has_joined = True

    def _on_refused(self, router: str, detail: str) -> None:
        """Handles a router's refusal of this node. It raises StartupError if the node has never joined a router.

        After that the router may be the one that is wrong, so the node logs the refusal and keeps saying Hello.
        """
        text = f"the router at {router} refused this node: {detail}"
        if not self.has_joined:
            raise StartupError(text)
        if self._refusals.get(router) != detail:
            log.error("%s", text)
        self._refusals[router] = detail
        self.joined.discard(router)
