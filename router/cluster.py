"""The router's end of the control plane: who is a member, who is lost, and what each message means. No I/O."""

import logging
import secrets
from collections.abc import Callable

from pd.config import RoutingSettings
from router.checks import Checks
from router.dispatcher import Dispatcher
from router.pools import Node, Pools
from router.selections import Selections
from wire.control import Delivery
from wire.messages import (
    Checked,
    Declined,
    Drain,
    Draining,
    Failed,
    FromRouter,
    Goodbye,
    Heartbeat,
    Hello,
    Message,
    Prefilled,
    Refused,
    Reserved,
    Roster,
    Selected,
    Stranger,
    Tokens,
    Welcome,
)

ROSTER_S = 0.5
QUIET_S = 2.0
"""A node that has been silent for this long gets no new attempts."""

SILENT_S = 8.0
"""And now it is lost."""

UNLISTED_S = 5.0
"""A node's heartbeats may leave out an attempt for this long. After that, a message must have been lost."""

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self, settings: RoutingSettings, config_digest: str, send: Callable[[bytes, FromRouter], Delivery]
    ) -> None:
        self.pools = Pools(config_digest)
        self.dispatcher = Dispatcher(self.pools, settings, self._send_to_node)
        self.selections = Selections(self.pools, self._send_to_node)
        self._checks = Checks(self.pools, self.dispatcher)
        self._send = send
        self._welcome = Welcome(incarnation=secrets.token_hex(8))
        self._roster_at = 0.0
        self._ticked_at = 0.0
        self._disconnected: set[Node] = set()

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        self._forgive_own_pause(now)
        if isinstance(message, Hello):
            self._greet(peer, message, now)
        elif isinstance(message, Drain):
            self._drain(peer, message)
        elif node := self.pools.nodes.get(peer):
            node.heard_at, node.is_quiet = now, False
            self._hear(node, message, now)
        elif isinstance(message, Heartbeat):
            self._send(peer, Stranger())

    def call_roll(self, now: float) -> None:
        """Sends the rosters at once, which finds any node whose connection has closed."""
        self._roster_at = now
        self.tick(now)

    def tick(self, now: float) -> None:
        self._forgive_own_pause(now)
        if now >= self._roster_at:
            self._roster_at = now + ROSTER_S
            for node in self.pools.nodes.values():
                self._send_roster(node)

        for node in list(self.pools.nodes.values()):
            node.is_quiet = now - node.heard_at >= QUIET_S
            if node in self._disconnected:
                self._lose(node, "its connection closed", now, crashed=not node.is_draining)
            elif now - node.heard_at >= SILENT_S:
                self._lose(node, f"it was silent for {SILENT_S:g} s", now, crashed=False)
        self._disconnected.clear()

        self._follow_checks(now)
        self.dispatcher.dispatch(now)
        self.dispatcher.expire(now)
        self.selections.tick(now)

    def _hear(self, node: Node, message: Message, now: float) -> None:
        match message:
            case Tokens():
                for output in message.outputs:
                    self.dispatcher.receive(node, output, now)
                return  # The heartbeat that follows a sequence's end says what room there is.
            case Heartbeat():
                node.absorb(message, now)
                if message.draining:
                    self.pools.drain(node)
                for attempt, holding in list(node.holdings.items()):
                    if now - holding.heard_at >= UNLISTED_S:
                        self.dispatcher.retry(attempt, f"{node.hello.node} does not know the attempt", now)
            case Selected():
                self.selections.receive(node, message)
            case Checked():
                self._checks.receive(node, message)
                self._follow_checks(now)
            case Goodbye():
                node.is_draining = message.drained
                self._lose(node, message.detail, now, crashed=not message.drained)
            case Reserved() | Declined() | Prefilled() | Failed():
                self.dispatcher.receive(node, message, now)
        self.dispatcher.dispatch(now)

    def _greet(self, peer: bytes, hello: Hello, now: float) -> None:
        if peer not in self.pools.nodes:
            if objection := self.pools.objection(hello):
                log.warning("refused %r: %r", hello.node, objection)
                self._send(peer, Refused(detail=objection))
                return
            self.pools.add(peer, hello, now)
        self._send(peer, self._welcome)

    def _follow_checks(self, now: float) -> None:
        while self._checks.refusals:
            node, reason = self._checks.refusals.pop()
            if node.lost_because is None:
                self.pools.bar(node, reason)
                self._send(node.peer, Refused(detail=reason))
                self._lose(node, reason, now, crashed=False)
        self._checks.tick(now)

    def _drain(self, operator: bytes, order: Drain) -> None:
        node = next((node for node in self.pools.nodes.values() if node.hello.incarnation == order.incarnation), None)
        if node is None:
            self._send(operator, Refused(detail="that node is no member"))
            return
        self.pools.drain(node)
        self._send_roster(node)
        self._send(operator, Draining())

    def _forgive_own_pause(self, now: float) -> None:
        """While the router stood still it could hear nobody, so that time does not count against nodes."""
        gap_s, self._ticked_at = now - self._ticked_at, now
        for node in self.pools.nodes.values() if gap_s >= QUIET_S else ():
            node.heard_at += gap_s
            for holding in node.holdings.values():
                holding.heard_at += gap_s

    def _lose(self, node: Node, reason: str, now: float, *, crashed: bool) -> None:
        self.pools.remove(node, reason)
        self.dispatcher.lose(node, now, crashed=crashed)

    def _send_roster(self, node: Node) -> None:
        roster = Roster(
            attempts=tuple(node.holdings),
            drain=node.is_draining,
            checking=node.is_unchecked,
            resend_hints=node.incomplete_hint_epoch,
        )
        self._send_to_node(node, roster)

    def _send_to_node(self, node: Node, message: FromRouter) -> None:
        if self._send(node.peer, message) is Delivery.DISCONNECTED:
            self._disconnected.add(node)
