"""A node's connections to its routers. A name stands for all its addresses, which may come and go."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from pd.node.membership import Membership
from wire.control import ControlClient
from wire.messages import FromNode, Welcome
from wire.transports.sockets import local_address_towards, split_address

LOOK_UP_S = 2.0
SILENT_S = 10.0
"""A router that has left DNS may still be finishing its streams, so it is dropped only after this much silence."""

MAX_ADDRESSES = 64
"""For each name."""

log = logging.getLogger(__name__)


@dataclass
class _RouterConnection:
    client: ControlClient
    listening: asyncio.Task[None]
    heard_at: float = field(default_factory=time.monotonic)
    incarnation: str | None = None  # the router's


class RouterConnections:
    def __init__(self, names: Sequence[str], incarnation: str, secrets: Sequence[str]) -> None:
        self._incarnation = incarnation
        self._secrets = secrets
        self._found: dict[str, list[str] | None] = dict.fromkeys(names)  # None: not looked up yet
        self._connections: dict[str, _RouterConnection] = {}
        self._twins: dict[str, str] = {}  # addresses that are not dialled, each with another of the same router

    @property
    def _addresses(self) -> list[str]:
        return [address for found in self._found.values() for address in found or ()]

    async def own_address(self) -> str:
        """This host's address on the way to a router. Waits until there is such a way."""
        while True:
            await asyncio.gather(*map(self._look_up, self._found))
            if found := [own for address in self._addresses if (own := local_address_towards(address))]:
                return min(found, key=lambda own: own.startswith("127."))
            await asyncio.sleep(LOOK_UP_S)

    def send(self, address: str, message: FromNode) -> None:
        if connection := self._connections.get(address):
            connection.client.send(message)

    async def serve(self, membership: Membership, on_joining: Callable[[], None]) -> None:
        async def follow(name: str) -> NoReturn:
            while True:
                await self._look_up(name)
                self._drop_silent(membership)
                for address in set(self._addresses) - self._connections.keys() - self._twins.keys():
                    client = ControlClient(address, self._incarnation, self._secrets, queue_while_down=False)
                    listening = group.create_task(self._listen(address, membership, on_joining))
                    self._connections[address] = _RouterConnection(client, listening)
                    membership.add_router(address)
                await asyncio.sleep(LOOK_UP_S)

        async with asyncio.TaskGroup() as group:
            for name in self._found:
                group.create_task(follow(name))

    def close(self, flush_s: float) -> None:
        for connection in self._connections.values():
            connection.client.close(flush_s)

    async def _look_up(self, name: str) -> None:
        """A failure keeps the addresses that the name last had."""
        host, port = split_address(name)
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, family=socket.AF_INET)
        except (OSError, UnicodeError) as error:
            if self._found[name] is None:
                log.warning("the router's name %r has no IPv4 address yet: %s", host, error)
                self._found[name] = []
        else:
            self._found[name] = sorted({f"{entry[4][0]}:{port}" for entry in found})[:MAX_ADDRESSES]

    async def _listen(self, address: str, membership: Membership, on_joining: Callable[[], None]) -> None:
        connection = self._connections[address]
        async for message in connection.client.receive():
            connection.heard_at = time.monotonic()
            if isinstance(message, Welcome) and (twin := self._other_way_to(message.incarnation, address)):
                self._twins[address] = twin  # The router would take each connection for the other's successor.
                self._drop(address, membership)
                return
            if isinstance(message, Welcome):
                connection.incarnation = message.incarnation

            had_joined = membership.has_joined
            membership.receive(address, message)
            if membership.has_joined and not had_joined:
                on_joining()

    def _other_way_to(self, incarnation: str, address: str) -> str | None:
        others = (other for other, connection in self._connections.items() if connection.incarnation == incarnation)
        return next((other for other in others if other != address), None)

    def _drop_silent(self, membership: Membership) -> None:
        for address, connection in list(self._connections.items()):
            if time.monotonic() - connection.heard_at >= SILENT_S:
                connection.incarnation = None
                self._twins = {twin: other for twin, other in self._twins.items() if other != address}
                membership.joined.discard(address)
                if address not in self._addresses:
                    self._drop(address, membership)

    def _drop(self, address: str, membership: Membership) -> None:
        connection = self._connections.pop(address)
        connection.listening.cancel()
        connection.client.close()
        membership.remove_router(address)
