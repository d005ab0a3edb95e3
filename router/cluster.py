"""The router's end of the control plane: who is a member, who is lost, and what each message means. No I/O."""

import logging
from collections.abc import Callable

from pd.config import RoutingSettings
from router.dispatcher import Dispatcher
from router.pools import Node, Pools
from wire.control import Delivery
from wire.messages import (
    Declined,
    Failed,
    FromRouter,
    Heartbeat,
    Hello,
    Message,
    Prefilled,
    Refused,
    Reserved,
    Roster,
    Stranger,
    Tokens,
    Welcome,
)

ROSTER_S = 0.5
NODE_SILENCE_S = 10.0
UNLISTED_S = 5.0
"""A node's heartbeats may leave out an attempt for this long. After that, a message must have been lost."""

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self, settings: RoutingSettings, config_digest: str, send: Callable[[bytes, FromRouter], Delivery]
    ) -> None:
        self.pools = Pools(config_digest)
        self.dispatcher = Dispatcher(self.pools, settings, self._send_to_node)
        self._send = send
        self._roster_at = 0.0
        self._disconnected: set[Node] = set()

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        node = self.pools.nodes.get(peer)
        if isinstance(message, Hello):
            self._greet(peer, message, now)
            return
        if node is None:
            if isinstance(message, Heartbeat):
                self._send(peer, Stranger())
            return

        node.heard_at = now
        match message:
            case Tokens():
                for output in message.outputs:
                    self.dispatcher.receive(node, output, now)
                return  # The heartbeat that follows a sequence's end says what room there is.
            case Heartbeat():
                node.absorb(message, now)
                for attempt, holding in list(node.holdings.items()):
                    if now - holding.heard_at >= UNLISTED_S:
                        self.dispatcher.retry(attempt, f"{node.hello.node} does not know the attempt", now)
            case Reserved() | Declined() | Prefilled() | Failed():
                self.dispatcher.receive(node, message, now)
        self.dispatcher.dispatch(now)

    def tick(self, now: float) -> None:
        if now >= self._roster_at:
            self._roster_at = now + ROSTER_S
            for node in self.pools.nodes.values():
                self._send_to_node(node, Roster(attempts=tuple(node.holdings)))

        for node in list(self.pools.nodes.values()):
            if node in self._disconnected:
                self._lose(node, "its connection closed", now)
            elif now - node.heard_at >= NODE_SILENCE_S:
                self._lose(node, f"it was silent for {NODE_SILENCE_S:g} s", now)
        self._disconnected.clear()

        self.dispatcher.dispatch(now)
        self.dispatcher.expire(now)

    def _greet(self, peer: bytes, hello: Hello, now: float) -> None:
        if peer not in self.pools.nodes:
            if objection := self.pools.objection(hello):
                log.warning("refused %r: %r", hello.node, objection)
                self._send(peer, Refused(detail=objection))
                return
            self.pools.add(peer, hello, now)
        self._send(peer, Welcome())

    def _lose(self, node: Node, reason: str, now: float) -> None:
        self.pools.remove(node, reason)
        for attempt in list(node.holdings):
            self.dispatcher.retry(attempt, f"{node.hello.node} was lost: {reason}", now)

    def _send_to_node(self, node: Node, message: FromRouter) -> None:
        if self._send(node.peer, message) is Delivery.DISCONNECTED:
            self._disconnected.add(node)
