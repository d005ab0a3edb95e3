"""Keeps a node connected to its routers.

Each name in --router stands for all its IPv4 addresses. Names are looked up repeatedly, so routers may come and go.
A router with several workers says so, and the node then joins each of them as a router of its own.
"""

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
from wire.router_workers import TO_NODE, RouterWorkers
from wire.transports.sockets import local_address_towards, split_address

LOOK_UP_S = 2.0
SILENT_S = 10.0
"""A router that has left DNS may still be finishing its requests, so it is dropped only after this much silence."""

MAX_ADDRESSES = 64
"""The most addresses that one name may stand for."""

log = logging.getLogger(__name__)


@dataclass
class _RouterConnection:
    client: ControlClient
    listening: asyncio.Task[None]
    last_message_at: float = field(default_factory=time.monotonic)
    incarnation: str | None = None  # the router's
    workers: list[str] = field(default_factory=list)  # the addresses of all its workers, if it has several


class RouterConnections:
    """Dials every address of the routers' names, and gives the messages that arrive to a Membership."""

    def __init__(self, names: Sequence[str], incarnation: str, secrets: Sequence[str]) -> None:
        self._incarnation = incarnation
        self._secrets = secrets
        self._resolved: dict[str, list[str] | None] = dict.fromkeys(names)  # None until the first look-up
        self._connections: dict[str, _RouterConnection] = {}
        self._duplicates: dict[str, str] = {}
        """Addresses that are not dialled, each with the address at which the same router is connected already."""

        self._may_have_new_addresses = asyncio.Event()

    @property
    def _addresses(self) -> list[str]:
        named = [address for found in self._resolved.values() for address in found or ()]
        return named + [address for connection in self._connections.values() for address in connection.workers]

    async def own_address(self) -> str:
        """Returns this host's address on the route to a router, not loopback if possible. It waits for a route."""
        while True:
            await asyncio.gather(*map(self._look_up, self._resolved))
            own_addresses = [own for own in map(local_address_towards, self._addresses) if own]
            if own_addresses:
                return min(own_addresses, key=lambda own: own.startswith("127."))
            await asyncio.sleep(LOOK_UP_S)

    def send(self, address: str, message: FromNode) -> None:
        if connection := self._connections.get(address):
            connection.client.send(message)

    async def serve(self, membership: Membership, on_joined: Callable[[], None]) -> None:
        """Keeps resolving every router name and dialling its new addresses, and never returns.

        `on_joined` is called once, when a router is first ready to give work.
        """

        async def follow(name: str) -> NoReturn:
            while True:
                await self._look_up(name)
                self._drop_silent(membership)
                self._may_have_new_addresses.set()
                await asyncio.sleep(LOOK_UP_S)

        async with asyncio.TaskGroup() as group:
            for name in self._resolved:
                group.create_task(follow(name))
            while await self._may_have_new_addresses.wait():
                self._may_have_new_addresses.clear()
                for address in set(self._addresses) - self._connections.keys() - self._duplicates.keys():
                    client = ControlClient(address, self._incarnation, self._secrets, queue_while_down=False)
                    listening = group.create_task(self._listen(address, membership, on_joined))
                    self._connections[address] = _RouterConnection(client, listening)
                    membership.add_router(address)

    def close(self, flush_s: float) -> None:
        for connection in self._connections.values():
            connection.client.close(flush_s)

    async def _look_up(self, name: str) -> None:
        """Resolves a name. If that fails, the name keeps the addresses that it last had."""
        host, port = split_address(name)
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, family=socket.AF_INET)
        except (OSError, UnicodeError) as error:
            if self._resolved[name] is None:
                log.warning("the router's name %r has no IPv4 address yet: %s", host, error)
                self._resolved[name] = []
        else:
            self._resolved[name] = sorted({f"{entry[4][0]}:{port}" for entry in found})[:MAX_ADDRESSES]

    async def _listen(self, address: str, membership: Membership, on_joined: Callable[[], None]) -> None:
        connection = self._connections[address]
        async for message in connection.client.receive_as(TO_NODE):
            connection.last_message_at = time.monotonic()
            if isinstance(message, RouterWorkers):
                self._set_workers(connection, message.addresses(address))
                continue
            if isinstance(message, Welcome):
                if other := self._other_address_of(message.incarnation, address):
                    # With two connections, the router would take each one for the other's successor.
                    self._duplicates[address] = other
                    self._drop(address, membership)
                    return
                connection.incarnation = message.incarnation
                connection.workers = []  # The router may have started again, with fewer.

            had_joined = membership.has_joined
            membership.receive(address, message)
            if membership.has_joined and not had_joined:
                on_joined()

    def _set_workers(self, connection: _RouterConnection, addresses: list[str]) -> None:
        if addresses != connection.workers:
            connection.workers = addresses
            self._may_have_new_addresses.set()

    def _other_address_of(self, incarnation: str, address: str) -> str | None:
        """Returns another address at which the router of this incarnation is connected, if there is one."""
        others = (other for other, connection in self._connections.items() if connection.incarnation == incarnation)
        return next((other for other in others if other != address), None)

    def _drop_silent(self, membership: Membership) -> None:
        """Goes back to saying Hello to each silent router, and disconnects from one that has also left DNS."""
        for address, connection in list(self._connections.items()):
            if time.monotonic() - connection.last_message_at >= SILENT_S:
                connection.incarnation = None
                connection.workers = []
                self._duplicates = {each: used for each, used in self._duplicates.items() if used != address}
                membership.joined.discard(address)
                if address not in self._addresses:
                    self._drop(address, membership)

    def _drop(self, address: str, membership: Membership) -> None:
        connection = self._connections.pop(address)
        connection.listening.cancel()
        connection.client.close()
        membership.remove_router(address)
