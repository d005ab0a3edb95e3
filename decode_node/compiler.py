"""Holds orders back while their grammars compile on other threads."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from decode_node.grammars import Grammars, Matcher
from pd.errors import GrammarError
from pd.node.role import Parts
from pd.textfiles import read_text
from wire.messages import AttemptId, Reserve

COMPILE_WAIT_S = 10.0
THREADS = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Waiting:
    router: str
    task: asyncio.Task[None]


class Compiler:
    def __init__(self, grammars: Grammars) -> None:
        self.waiting: dict[AttemptId, Waiting] = {}
        self._grammars = grammars
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="grammar")

    def start(self, router: str, order: Reserve, done: Callable[[Matcher | GrammarError], None]) -> None:
        if order.attempt not in self.waiting:
            self.waiting[order.attempt] = Waiting(router, asyncio.create_task(self._run(order, done)))

    def cancel(self, attempt: AttemptId) -> None:
        if waiting := self.waiting.pop(attempt, None):
            waiting.task.cancel()

    async def _run(self, order: Reserve, done: Callable[[Matcher | GrammarError], None]) -> None:
        outcome: Matcher | GrammarError
        try:
            async with asyncio.timeout(COMPILE_WAIT_S):
                outcome = await asyncio.get_running_loop().run_in_executor(self._threads, self._compile, order)
        except TimeoutError:
            outcome = GrammarError(f"it did not compile within {COMPILE_WAIT_S:g} s")
        except (GrammarError, ValueError) as error:
            outcome = GrammarError(str(error))
        del self.waiting[order.attempt]
        done(outcome)

    def _compile(self, order: Reserve) -> Matcher:
        assert order.sampling.grammar is not None
        matcher = self._grammars.start(order.sampling.grammar)
        matcher.allowed(order.generated)  # A resumed reply's replay stays off the step too.
        return matcher


def load_compiler(parts: Parts) -> Compiler | None:
    """None if the model has no tokenizer that grammars can be compiled for."""
    try:
        if parts.tokenizer is None:
            raise ValueError("the model has no tokenizer.json")
        return Compiler(Grammars(read_text(parts.tokenizer), parts.vocabulary))
    except ValueError as error:
        log.warning("this node cannot enforce grammars: %s", error)
        return None
