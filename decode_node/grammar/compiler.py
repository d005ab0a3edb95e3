"""Holds a Reserve command back while its grammar compiles, and while a resumed reply is replayed through it."""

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
    """A request whose grammar is compiling, and the router that sent it."""

    router: str
    matcher: GrammarMatcher


class AsyncGrammarCompiler:
    """Compiles grammars off the event loop, each on a thread of its own.

    Routers count the waiting commands among the node's requests, which bounds the threads.
    """

    def __init__(self, pool: GrammarPool) -> None:
        self.waiting: dict[AttemptId, PendingCompile] = {}
        self._pool = pool

    def start(self, router: str, command: Reserve, done: Callable[[GrammarMatcher | Exception], None]) -> None:
        """Starts compiling a command's grammar. `done` gets the matcher or the error, unless `cancel` comes first.

        Whoever is given a matcher must close it.
        """
        if command.attempt in self.waiting:
            return
        assert command.sampling.grammar is not None
        waiting = PendingCompile(router, GrammarMatcher(self._pool, command.sampling.grammar))
        self.waiting[command.attempt] = waiting

        def finish(job: asyncio.Future[Any]) -> None:
            error = job.exception()
            if self.waiting.get(command.attempt) is not waiting:
                return
            del self.waiting[command.attempt]
            if error is None:
                done(waiting.matcher)
                return
            waiting.matcher.close()
            if not isinstance(error, GrammarError):
                log.error("the grammar of %s could not be compiled", command.attempt.request, exc_info=error)
            assert isinstance(error, Exception)
            done(error)

        thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        loop = asyncio.get_running_loop()
        loop.run_in_executor(thread, waiting.matcher.prepare, command.generated).add_done_callback(finish)
        thread.shutdown(wait=False)

    def cancel(self, attempt: AttemptId) -> None:
        """Kills the worker that is compiling this attempt's grammar, if there is one."""
        if waiting := self.waiting.pop(attempt, None):
            waiting.matcher.close()


def load_compiler(loaded: LoadedEngine) -> AsyncGrammarCompiler | None:
    """Returns the node's grammar compiler, or None if the model has no tokenizer that llguidance can read."""
    try:
        if loaded.tokenizer is None:
            raise ValueError("the model has no tokenizer.json")
        return AsyncGrammarCompiler(GrammarPool(loaded.tokenizer, loaded.vocabulary, loaded.cores.own))
    except ValueError as error:
        log.warning("this node cannot enforce grammars: %s", error)
        return None
