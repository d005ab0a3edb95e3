"""The router's end of the control plane: it tracks which nodes are members, and routes each message to its handler."""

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
"""A node that has been silent for this long is lost."""

UNLISTED_S = 5.0
"""An attempt that its node's heartbeats have left out for this long is retried, since a message must have been lost."""

log = logging.getLogger(__name__)


class ControlPlane:
    """Owns the node registry, the request dispatcher and the compression dispatcher, and drives them.

    The caller passes every control message to `receive`, and calls `tick` at least once in each heartbeat interval.
    """

    def __init__(
        self, settings: RoutingSettings, config_digest: str, send: Callable[[bytes, FromRouter], Delivery]
    ) -> None:
        self.registry = NodeRegistry(config_digest)
        self.dispatcher = Dispatcher(self.registry, settings, self._send_to_node)
        self.compression = CompressionDispatcher(self.registry, self._send_to_node)
        self._validations = KVValidations(self.registry, self.dispatcher)
        self._send = send
        self._welcome = Welcome(incarnation=secrets.token_hex(8))
        self._next_heartbeat_at = 0.0
        self._ticked_at = 0.0
        self._disconnected: set[NodeState] = set()

    def receive(self, peer: bytes, message: ControlMessage, now: float) -> None:
        """Handles one message from a node, or a drain command from an operator."""
        self._discount_own_pause(now)
        if isinstance(message, Hello):
            self._on_hello(peer, message, now)
        elif isinstance(message, Drain):
            self._on_drain(peer, message)
        elif node := self.registry.nodes.get(peer):
            node.heard_at = now
            node.is_quiet = False
            self._on_member_message(node, message, now)
        elif isinstance(message, Heartbeat):
            self._send(peer, UnknownNode())

    def send_heartbeats_now(self, now: float) -> None:
        """Sends heartbeats ahead of time. A failed send reveals which node's connection has closed."""
        self._next_heartbeat_at = now
        self.tick(now)

    def tick(self, now: float) -> None:
        """Does all that depends on time: sends heartbeats, removes lost nodes, and starts or times out requests."""
        self._discount_own_pause(now)
        if now >= self._next_heartbeat_at:
            self._next_heartbeat_at = now + HEARTBEAT_INTERVAL_S
            for node in self.registry.nodes.values():
                self._send_heartbeat(node)

        for node in list(self.registry.nodes.values()):
            node.is_quiet = now - node.heard_at >= QUIET_S
            if node in self._disconnected:
                self._remove_node(node, "its connection closed", now, crashed=not node.is_draining)
            elif now - node.heard_at >= SILENT_S:
                self._remove_node(node, f"it was silent for {SILENT_S:g} s", now, crashed=False)
        self._disconnected.clear()

        self._update_validations(now)
        self.dispatcher.dispatch(now)
        self.dispatcher.tick(now)
        self.compression.tick(now)

    def _on_member_message(self, node: NodeState, message: ControlMessage, now: float) -> None:
        match message:
            case Tokens():
                self.dispatcher.on_tokens(node, message, now)
                return  # Nothing is dispatched yet: the heartbeat that follows a sequence's end reports the freed room.
            case Heartbeat():
                node.on_heartbeat(message, now)
                if message.draining:
                    self.registry.drain(node)
                for attempt, assignment in list(node.assignments.items()):
                    if now - assignment.heard_at >= UNLISTED_S:
                        self.dispatcher.retry(attempt, f"{node.hello.node} does not know the attempt", now)
            case PromptCompressed():
                self.compression.receive(node, message)
            case Checked():
                self._validations.receive(node, message)
                self._update_validations(now)
            case Goodbye():
                node.is_draining = message.drained
                self._remove_node(node, message.detail, now, crashed=not message.drained)
            case Reserved() | RequestDeclined() | Prefilled() | Failed():
                self.dispatcher.receive(node, message, now)
        self.dispatcher.dispatch(now)

    def _on_hello(self, peer: bytes, hello: Hello, now: float) -> None:
        """Admits or refuses a node. A member that repeats its Hello gets the same Welcome."""
        if peer not in self.registry.nodes:
            if reason := self.registry.rejection_reason(hello):
                log.warning("refused %r: %r", hello.node, reason)
                self._send(peer, MessageRefused(detail=reason))
                return
            self.registry.add(peer, hello, now)
        self._send(peer, self._welcome)

    def _update_validations(self, now: float) -> None:
        """Removes the nodes that failed KV validation, and starts the validations that are due."""
        while self._validations.rejected_nodes:
            node, reason = self._validations.rejected_nodes.pop()
            if node.lost_because is None:
                self.registry.ban(node, reason)
                self._send(node.peer, MessageRefused(detail=reason))
                self._remove_node(node, reason, now, crashed=False)
        self._validations.tick(now)

    def _on_drain(self, operator: bytes, command: Drain) -> None:
        node = next(
            (node for node in self.registry.nodes.values() if node.hello.incarnation == command.incarnation), None
        )
        if node is None:
            self._send(operator, MessageRefused(detail="that node is no member"))
            return
        self.registry.drain(node)
        self._send_heartbeat(node)
        self._send(operator, Draining())

    def _discount_own_pause(self, now: float) -> None:
        """Moves the nodes' timestamps forward after the router itself was paused, since it could hear nobody then."""
        gap_s = now - self._ticked_at
        self._ticked_at = now
        if gap_s < QUIET_S:
            return
        for node in self.registry.nodes.values():
            node.heard_at += gap_s
            for assignment in node.assignments.values():
                assignment.heard_at += gap_s

    def _remove_node(self, node: NodeState, reason: str, now: float, *, crashed: bool) -> None:
        self.registry.remove(node, reason)
        self.dispatcher.on_node_lost(node, now, crashed=crashed)

    def _send_heartbeat(self, node: NodeState) -> None:
        """Sends the list of the attempts that the router still wants on this node, which renews their leases."""
        heartbeat = RouterHeartbeat(
            attempts=tuple(node.assignments),
            drain=node.is_draining,
            checking=node.is_unvalidated,
            resend_hints=node.incomplete_hint_epoch,
        )
        self._send_to_node(node, heartbeat)

    def _send_to_node(self, node: NodeState, message: FromRouter) -> None:
        if self._send(node.peer, message) is Delivery.DISCONNECTED:
            self._disconnected.add(node)
