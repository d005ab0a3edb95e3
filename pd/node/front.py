"""A role that stands before another, and passes on whatever it does not override."""

from collections.abc import Callable
from typing import Any

from pd.engine import SequenceOutput
from pd.node.role import NodeRole
from wire.messages import AttemptId, CompressPrompt, NodeStats, Prefill, Reserve


class RoleWrapper(NodeRole):
    def __init__(self, role: NodeRole) -> None:
        self._role = role

    def capabilities(self) -> set[str]:
        return self._role.capabilities()

    async def open(self) -> None:
        await self._role.open()
        self.target = self._role.target

    async def serve(self) -> None:
        await self._role.serve()

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        self._role.on_request(router, order)

    def on_select(self, router: str, order: CompressPrompt) -> None:
        self._role.on_select(router, order)

    def renew(self, attempt: AttemptId) -> None:
        self._role.renew(attempt)

    def release(self, attempt: AttemptId) -> None:
        self._role.release(attempt)

    def on_step(self, progress: list[SequenceOutput]) -> None:
        self._role.on_step(progress)

    def tick(self) -> None:
        self._role.tick()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return self._role.attempts(router)

    def load(self) -> NodeStats:
        return self._role.load()

    def routes(self) -> dict[str, Callable[[], Any]]:
        return self._role.routes()
