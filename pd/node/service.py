"""The event loop of a loaded node. Its thread owns the engine and the role; steps compute on another."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from pd.node.membership import Membership
from pd.node.role import NodeRole, Parts, Shell
from wire.control import ControlClient
from wire.messages import FromNode, Hello
from wire.transports.base import Transport

HEARTBEAT_S = 0.5
BUSY_TICK_S = 0.05
"""How often timers are looked at while there are requests."""


class NodeService:
    def __init__(
        self,
        parts: Parts,
        incarnation: str,
        transports: tuple[Transport, ...],
        routers: dict[str, ControlClient],
        make_role: Callable[[Parts, Shell], NodeRole],
        make_hello: Callable[[NodeRole], Hello],
    ) -> None:
        self.joined = asyncio.Event()
        self._engine = parts.engine
        self._routers = routers
        self._work = asyncio.Event()
        self._beat_is_due = False

        self.role = make_role(parts, Shell(incarnation, transports, time.monotonic, self._send, self._changed))
        self.hello = make_hello(self.role)
        self.membership = Membership(self.hello, self.role, parts.engine.pool, list(routers), self._send)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.role.serve())
            tasks.create_task(self._step())
            tasks.create_task(self._tick())
            for router in self._routers:
                tasks.create_task(self._listen(router))

    def _send(self, router: str, message: FromNode) -> None:
        self._routers[router].send(message)

    def _changed(self) -> None:
        self._work.set()
        if not self._beat_is_due:
            self._beat_is_due = True
            asyncio.get_running_loop().call_soon(self._beat)

    def _beat(self) -> None:
        self._beat_is_due = False
        self.membership.beat()

    async def _listen(self, router: str) -> None:
        async for message in self._routers[router].receive():
            self.membership.receive(router, message)
            if self.membership.has_joined:
                self.joined.set()

    async def _step(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        worker = ThreadPoolExecutor(1, thread_name_prefix="step")
        while True:
            self._work.clear()
            step = self._engine.schedule()
            self.role.stepped([])
            if step is None:
                await self._work.wait()
                continue

            await loop.run_in_executor(worker, step.launch)
            held = self._engine.pool.held
            self.role.stepped(self._engine.commit(step))
            if self._engine.pool.held < held:
                self._changed()

    async def _tick(self) -> NoReturn:
        beat_at = 0.0
        while True:
            self.role.tick()
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + HEARTBEAT_S
                self.membership.beat()
            await asyncio.sleep(BUSY_TICK_S if self.role.load().requests else HEARTBEAT_S)
