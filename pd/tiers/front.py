"""Gives the gate its turns on the event loop, and keeps a Reserve from the role until its pages are gathered.

A Prefill passes at once. It waits in the scheduler, which asks the gate when its turn comes, as for the preempted.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from pd.core.sequence import Sequence
from pd.node.front import RoleWrapper
from pd.node.role import NodeContext, NodeRole
from pd.tiers.gate import Prefetcher
from wire.messages import AttemptId, NodeStats, Prefill, Reserve

CLOSE_WAIT_S = 5.0


class PrefetchingRole(RoleWrapper):
    def __init__(
        self, gate: Prefetcher, max_requests: int, vocabulary: int, role: NodeRole, shell: NodeContext
    ) -> None:
        super().__init__(role)
        self._gate = gate
        self._max_requests = max_requests
        self._vocabulary = vocabulary
        self._changed = shell.notify_load_changed
        self._held: dict[AttemptId, str] = {}  # each one's router
        self._is_due = asyncio.Event()
        gate.wake, gate.on_release = self._is_due.set, shell.notify_load_changed

    async def serve(self) -> None:
        with self._following_the_disk():
            async with asyncio.TaskGroup() as group:
                group.create_task(self._role.serve())
                group.create_task(self._take_turns())

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        if order.attempt in self._held:
            return
        if not isinstance(order, Reserve) or not self._may_hold(router, order):
            self._role.on_request(router, order)
            return

        tokens = [*order.prompt, *order.generated]
        sequence = Sequence(order.attempt, tokens, len(order.prompt), order.sampling, order.salt)
        self._held[order.attempt] = router
        if not self._gate.prefetch(sequence, partial(self._pass_on, order)):
            self._pass_on(order)

    def release(self, attempt: AttemptId) -> None:
        self._held.pop(attempt, None)
        if self._gate.drop(attempt):
            self._changed()
        self._role.release(attempt)

    def tick(self) -> None:
        self._role.tick()
        self._gate.token_s = self._role.load().step_times.prefill_token_s or self._gate.token_s
        self._is_due.set()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return (*self._role.attempts(router), *(attempt for attempt, own in self._held.items() if own == router))

    def load(self) -> NodeStats:
        load = self._role.load()
        return load.model_copy(update={"requests": load.requests + len(self._held)})

    def _may_hold(self, router: str, order: Reserve) -> bool:
        """Not one that the role has already, or would decline."""
        load = self.load()
        has_room = load.requests < self._max_requests and not load.waiting
        is_valid = max(order.prompt + order.generated) < self._vocabulary
        return has_room and is_valid and order.attempt not in self._role.attempts(router)

    def _pass_on(self, order: Reserve) -> None:
        router = self._held.pop(order.attempt)
        self._role.on_request(router, order)
        if order.attempt not in self._role.attempts(router):
            self._gate.drop(order.attempt)

    async def _take_turns(self) -> NoReturn:
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            if self._gate.poll():
                self._is_due.set()
                await asyncio.sleep(0)

    @contextlib.contextmanager
    def _following_the_disk(self) -> Iterator[None]:
        if disk := self._gate.store.disk:
            disk.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._is_due.set)
        try:
            yield
        finally:
            if disk:
                with contextlib.suppress(TimeoutError):  # The node is leaving, so its loop may stand still.
                    disk.close().result(CLOSE_WAIT_S)
