"""A node's ties to its routers: saying Hello, heartbeats, and passing orders to its role. No I/O."""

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
    def __init__(self, hello: Hello, role: NodeRole, pool: PagePool, send: Callable[[str, FromNode], None]) -> None:
        self.joined: set[str] = set()
        self.has_joined = False
        """Whether any router has ever been ready to give it work."""

        self.is_draining = False
        self._hello = hello
        self._role = role
        self._pool = pool
        self._routers: list[str] = []
        self._send = send
        self._refusals: dict[str, str] = {}
        self._checking: set[str] = set()  # the routers that have yet to approve its KV
        self._hints: dict[str, HintStream] = {}  # by router, from its Welcome on
        self._hint_epochs = itertools.count(1)

    @property
    def is_drained(self) -> bool:
        return self.is_draining and not any(self._role.attempts(router) for router in self._routers)

    @property
    def health(self) -> str:
        if self.is_draining or not self.joined:
            return "draining" if self.is_draining else "no router"
        return "ok" if self.joined - self._checking else "being checked"

    def add_router(self, router: str) -> None:
        self._routers.append(router)

    def remove_router(self, router: str) -> None:
        """Its leases are left to expire."""
        self._routers.remove(router)
        self._checking.discard(router)
        self.joined.discard(router)
        self._refusals.pop(router, None)
        self._hints.pop(router, None)

    def drain(self) -> None:
        """Takes no more orders, and asks every router to move what is here."""
        if not self.is_draining:
            log.info("draining")
            self.is_draining = True
            self.send_heartbeats()

    def say_goodbye(self, detail: str, *, drained: bool) -> None:
        """The last that routers hear, or the node would join again in the moment before it exits."""
        for router in self._routers:
            self._send(router, Goodbye(detail=detail, drained=drained))
        self._send = lambda router, message: None

    def receive(self, router: str, message: ControlMessage) -> None:
        match message:
            case Reserve() | Prefill() if self.is_draining:
                self._send(
                    router, RequestDeclined(attempt=message.attempt, reason=Reason.BUSY, detail="the node is draining")
                )
            case Reserve() | Prefill():
                self._role.on_request(router, message)
            case CompressPrompt():
                self._role.on_select(router, message)
            case Release():
                self._role.release(message.attempt)
            case RouterHeartbeat():
                for attempt in message.attempts:
                    self._role.renew(attempt)
                if router in self.joined:
                    self._note_check(router, message.checking)
                    if message.resend_hints == self._hints[router].epoch:
                        self._restart_hints(router)
                if message.drain:
                    self.drain()
            case Welcome():
                self.joined.add(router)
                self._note_check(router, self._hello.check_tokens > 0)
                self._refusals.pop(router, None)
                self._restart_hints(router)
            case UnknownNode():
                self.joined.discard(router)
                self._send(router, self._hello)
            case MessageRefused():
                self._refused(router, message.detail)

    def send_heartbeats(self) -> None:
        self._collect_hints()
        for router in self._routers:
            if router in self.joined:
                self._beat(router)
            else:
                self._send(router, self._hello)

    def _collect_hints(self) -> None:
        added, evicted = self._pool.take_kv_events()
        for router in self.joined & self._hints.keys():
            self._hints[router].record(added, evicted)

    def _restart_hints(self, router: str) -> None:
        """Starts a new epoch, which lists every prefix key."""
        self._collect_hints()  # The list includes these changes, so the new epoch must not get them again.
        self._hints[router] = HintStream(next(self._hint_epochs), self._pool.known_hashes())
        self._beat(router)

    def _beat(self, router: str) -> None:
        hints = self._hints[router]
        batch = hints.next_batch()
        heartbeat = Heartbeat(
            stats=self._role.load(),
            attempts=self._role.attempts(router),
            hint_epoch=hints.epoch,
            hint_sequence=batch.sequence,
            prefixes_added=batch.added,
            prefixes_evicted=batch.evicted,
            draining=self.is_draining,
        )
        self._send(router, heartbeat)

    def _note_check(self, router: str, is_checking: bool) -> None:
        (self._checking.add if is_checking else self._checking.discard)(router)
        self.has_joined |= not is_checking

    def _refused(self, router: str, detail: str) -> None:
        """Fatal at start-up. Later the router may be the one that is wrong, so the node keeps asking."""
        text = f"the router at {router} refused this node: {detail}"
        if not self.has_joined:
            raise StartupError(text)
        if self._refusals.get(router) != detail:
            log.error("%s", text)
        self._refusals[router] = detail
        self.joined.discard(router)
