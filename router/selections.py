"""Asks prefill nodes which parts of long prompts to keep. No I/O or clock."""

from router.attempts import Send
from router.pools import Node, Pools
from wire.messages import Selected


class Selections:
    def __init__(self, pools: Pools, send: Send) -> None:
        self._pools = pools
        self._send = send

    def receive(self, node: Node, message: Selected) -> None:
        """Nothing asks yet."""

    def tick(self, now: float) -> None:
        """Nothing asks yet."""
