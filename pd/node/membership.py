"""A node's ties to its routers: saying Hello, heartbeats, and passing orders to its role. No I/O."""

import logging
from collections.abc import Callable

from pd.core.pool import PagePool
from pd.errors import StartupError
from pd.node.role import NodeRole
from wire.messages import (
    FromNode,
    Heartbeat,
    Hello,
    Message,
    Prefill,
    Refused,
    Release,
    Reserve,
    Roster,
    Stranger,
    Welcome,
)

log = logging.getLogger(__name__)


class Membership:
    def __init__(
        self, hello: Hello, role: NodeRole, pool: PagePool, routers: list[str], send: Callable[[str, FromNode], None]
    ) -> None:
        self.joined: set[str] = set()
        self.has_joined = False
        self._hello = hello
        self._role = role
        self._pool = pool
        self._routers = routers
        self._send = send
        self._refusals: dict[str, str] = {}

    def receive(self, router: str, message: Message) -> None:
        match message:
            case Reserve() | Prefill():
                self._role.take(router, message)
            case Release():
                self._role.release(message.attempt)
            case Roster():
                for attempt in message.attempts:
                    self._role.renew(attempt)
            case Welcome():
                self.joined.add(router)
                self.has_joined = True
                self._refusals.pop(router, None)
                self._beat(router, tuple(self._pool.cached), ())
            case Stranger():
                self.joined.discard(router)
                self._send(router, self._hello)
            case Refused():
                self._refused(router, message.detail)

    def beat(self) -> None:
        added, evicted = self._pool.take_changes()
        for router in self._routers:
            if router in self.joined:
                self._beat(router, added, evicted)
            else:
                self._send(router, self._hello)

    def _beat(self, router: str, added: tuple[bytes, ...], evicted: tuple[bytes, ...]) -> None:
        load, attempts = self._role.load(), self._role.attempts(router)
        self._send(router, Heartbeat(load=load, attempts=attempts, prefixes_added=added, prefixes_evicted=evicted))

    def _refused(self, router: str, detail: str) -> None:
        """Fatal at start-up. Later the router may be the one that is wrong, so the node keeps asking."""
        text = f"the router at {router} refused this node: {detail}"
        if not self.has_joined:
            raise StartupError(text)
        if self._refusals.get(router) != detail:
            log.error("%s", text)
        self._refusals[router] = detail
        self.joined.discard(router)
