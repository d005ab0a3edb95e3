"""Holds orders back while their grammars compile, and while a resumed reply is replayed through its grammar."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from decode_node.grammar.backend import GrammarMatcher
from decode_node.grammar.pool import GrammarPool
from pd.errors import GrammarError
from pd.node.role import LoadedEngine
from wire.messages import AttemptId, Reserve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingCompile:
    router: str
    matcher: GrammarMatcher


class AsyncGrammarCompiler:
    """Each waiting order has a thread. Routers count those orders among the node's requests, which bounds them."""

    def __init__(self, pool: GrammarPool) -> None:
        self.waiting: dict[AttemptId, PendingCompile] = {}
        self._pool = pool

    def start(self, router: str, order: Reserve, done: Callable[[GrammarMatcher | Exception], None]) -> None:
        """Calls `done` unless the order is cancelled first. Whoever is given a matcher must close it."""
        if order.attempt in self.waiting:
            return
        assert order.sampling.grammar is not None
        waiting = PendingCompile(router, GrammarMatcher(self._pool, order.sampling.grammar))
        self.waiting[order.attempt] = waiting

        def finish(job: asyncio.Future[Any]) -> None:
            error = job.exception()
            if self.waiting.get(order.attempt) is not waiting:
                return
            del self.waiting[order.attempt]
            if error is None:
                done(waiting.matcher)
                return
            waiting.matcher.close()
            if not isinstance(error, GrammarError):
                log.error("the grammar of %s could not be compiled", order.attempt.request, exc_info=error)
            assert isinstance(error, Exception)
            done(error)

        thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        loop = asyncio.get_running_loop()
        loop.run_in_executor(thread, waiting.matcher.allowed, order.generated).add_done_callback(finish)
        thread.shutdown(wait=False)

    def cancel(self, attempt: AttemptId) -> None:
        if waiting := self.waiting.pop(attempt, None):
            waiting.matcher.close()


def load_compiler(parts: LoadedEngine) -> AsyncGrammarCompiler | None:
    """None if the model has no tokenizer that grammars can be compiled for."""
    try:
        if parts.tokenizer is None:
            raise ValueError("the model has no tokenizer.json")
        return AsyncGrammarCompiler(GrammarPool(parts.tokenizer, parts.vocabulary, parts.cores.own))
    except ValueError as error:
        log.warning("this node cannot enforce grammars: %s", error)
        return None
