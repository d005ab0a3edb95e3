"""The router's end of the control plane: who is a member, who is lost, and what each message means. No I/O."""

import logging
import secrets
from collections.abc import Callable

from pd.config.settings import RoutingSettings
from router.cluster.compression import CompressionDispatcher
from router.cluster.dispatcher import Dispatcher
from router.cluster.kv_validation import KVValidations
from router.cluster.nodes import NodeRegistry, NodeState
from wire.control import Delivery
from wire.messages import (
    Checked,
    ControlMessage,
    Drain,
    Draining,
    Failed,
    FromRouter,
    Goodbye,
    Heartbeat,
    Hello,
    MessageRefused,
    Prefilled,
    PromptCompressed,
    RequestDeclined,
    Reserved,
    RouterHeartbeat,
    Tokens,
    UnknownNode,
    Welcome,
)

HEARTBEAT_INTERVAL_S = 0.5
QUIET_S = 2.0
"""A node that has been silent for this long gets no new attempts."""

SILENT_S = 8.0
"""And now it is lost."""

UNLISTED_S = 5.0
"""A node's heartbeats may leave out an attempt for this long. After that, a message must have been lost."""

log = logging.getLogger(__name__)


class ControlPlane:
    def __init__(
        self, settings: RoutingSettings, config_digest: str, send: Callable[[bytes, FromRouter], Delivery]
    ) -> None:
        self.registry = NodeRegistry(config_digest)
        self.dispatcher = Dispatcher(self.registry, settings, self._send_to_node)
        self.compression = CompressionDispatcher(self.registry, self._send_to_node)
        self._checks = KVValidations(self.registry, self.dispatcher)
        self._send = send
        self._welcome = Welcome(incarnation=secrets.token_hex(8))
        self._roster_at = 0.0
        self._ticked_at = 0.0
        self._disconnected: set[NodeState] = set()

    def receive(self, peer: bytes, message: ControlMessage, now: float) -> None:
        self._forgive_own_pause(now)
        if isinstance(message, Hello):
            self._greet(peer, message, now)
        elif isinstance(message, Drain):
            self._drain(peer, message)
        elif node := self.registry.nodes.get(peer):
            node.heard_at, node.is_quiet = now, False
            self._hear(node, message, now)
        elif isinstance(message, Heartbeat):
            self._send(peer, UnknownNode())

    def send_heartbeats_now(self, now: float) -> None:
        """Sends the rosters at once, which finds any node whose connection has closed."""
        self._roster_at = now
        self.tick(now)

    def tick(self, now: float) -> None:
        self._forgive_own_pause(now)
        if now >= self._roster_at:
            self._roster_at = now + HEARTBEAT_INTERVAL_S
            for node in self.registry.nodes.values():
                self._send_roster(node)

        for node in list(self.registry.nodes.values()):
            node.is_quiet = now - node.heard_at >= QUIET_S
            if node in self._disconnected:
                self._lose(node, "its connection closed", now, crashed=not node.is_draining)
            elif now - node.heard_at >= SILENT_S:
                self._lose(node, f"it was silent for {SILENT_S:g} s", now, crashed=False)
        self._disconnected.clear()

        self._follow_checks(now)
        self.dispatcher.dispatch(now)
        self.dispatcher.expire(now)
        self.compression.tick(now)

    def _hear(self, node: NodeState, message: ControlMessage, now: float) -> None:
        match message:
            case Tokens():
                for output in message.outputs:
                    self.dispatcher.receive(node, output, now)
                return  # The heartbeat that follows a sequence's end says what room there is.
            case Heartbeat():
                node.on_heartbeat(message, now)
                if message.draining:
                    self.registry.drain(node)
                for attempt, holding in list(node.assignments.items()):
                    if now - holding.heard_at >= UNLISTED_S:
                        self.dispatcher.retry(attempt, f"{node.hello.node} does not know the attempt", now)
            case PromptCompressed():
                self.compression.receive(node, message)
            case Checked():
                self._checks.receive(node, message)
                self._follow_checks(now)
            case Goodbye():
                node.is_draining = message.drained
                self._lose(node, message.detail, now, crashed=not message.drained)
            case Reserved() | RequestDeclined() | Prefilled() | Failed():
                self.dispatcher.receive(node, message, now)
        self.dispatcher.dispatch(now)

    def _greet(self, peer: bytes, hello: Hello, now: float) -> None:
        if peer not in self.registry.nodes:
            if objection := self.registry.rejection_reason(hello):
                log.warning("refused %r: %r", hello.node, objection)
                self._send(peer, MessageRefused(detail=objection))
                return
            self.registry.add(peer, hello, now)
        self._send(peer, self._welcome)

    def _follow_checks(self, now: float) -> None:
        while self._checks.rejected_nodes:
            node, reason = self._checks.rejected_nodes.pop()
            if node.lost_because is None:
                self.registry.ban(node, reason)
                self._send(node.peer, MessageRefused(detail=reason))
                self._lose(node, reason, now, crashed=False)
        self._checks.tick(now)

    def _drain(self, operator: bytes, order: Drain) -> None:
        node = next(
            (node for node in self.registry.nodes.values() if node.hello.incarnation == order.incarnation), None
        )
        if node is None:
            self._send(operator, MessageRefused(detail="that node is no member"))
            return
        self.registry.drain(node)
        self._send_roster(node)
        self._send(operator, Draining())

    def _forgive_own_pause(self, now: float) -> None:
        """While the router stood still it could hear nobody, so that time does not count against nodes."""
        gap_s, self._ticked_at = now - self._ticked_at, now
        for node in self.registry.nodes.values() if gap_s >= QUIET_S else ():
            node.heard_at += gap_s
            for holding in node.assignments.values():
                holding.heard_at += gap_s

    def _lose(self, node: NodeState, reason: str, now: float, *, crashed: bool) -> None:
        self.registry.remove(node, reason)
        self.dispatcher.on_node_lost(node, now, crashed=crashed)

    def _send_roster(self, node: NodeState) -> None:
        roster = RouterHeartbeat(
            attempts=tuple(node.assignments),
            drain=node.is_draining,
            checking=node.is_unvalidated,
            resend_hints=node.incomplete_hint_epoch,
        )
        self._send_to_node(node, roster)

    def _send_to_node(self, node: NodeState, message: FromRouter) -> None:
        if self._send(node.peer, message) is Delivery.DISCONNECTED:
            self._disconnected.add(node)
