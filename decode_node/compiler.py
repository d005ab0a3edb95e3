"""Holds orders back while their grammars compile, off the node's own thread."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher

from decode_node.grammars import Grammars, Matcher
from decode_node.taster import Taster
from pd.errors import GrammarError
from pd.node.role import Parts
from pd.textfiles import read_text
from wire.messages import AttemptId, Reserve

COMPILED_KEPT = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Waiting:
    router: str
    task: asyncio.Task[None]


class Compiler:
    """Routers count what waits here among the node's requests, which bounds it."""

    def __init__(self, grammars: Grammars, taster: Taster) -> None:
        self.waiting: dict[AttemptId, Waiting] = {}
        self._grammars = grammars
        self._taster = taster
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")

    def start(self, router: str, order: Reserve, done: Callable[[Matcher | Exception], None]) -> None:
        if order.attempt not in self.waiting:
            self.waiting[order.attempt] = Waiting(router, asyncio.create_task(self._run(order, done)))

    def cancel(self, attempt: AttemptId) -> None:
        if waiting := self.waiting.pop(attempt, None):
            waiting.task.cancel()

    async def _run(self, order: Reserve, done: Callable[[Matcher | Exception], None]) -> None:
        outcome: Matcher | Exception
        try:
            outcome = await self._prepare(order)
        except Exception as error:
            if not isinstance(error, GrammarError):
                log.exception("the grammar of %s could not be tried", order.attempt.request)
            outcome = error
        del self.waiting[order.attempt]
        done(outcome)

    async def _prepare(self, order: Reserve) -> Matcher:
        grammar, loop = order.sampling.grammar, asyncio.get_running_loop()
        assert grammar is not None
        if (compiled := self._compiled.pop(grammar.source, None)) is None:
            await self._taster.taste(grammar.source)
            compiled = await loop.run_in_executor(self._threads, self._grammars.compile, grammar.source)
        self._compiled[grammar.source] = compiled
        if len(self._compiled) > COMPILED_KEPT:
            self._compiled.popitem(last=False)

        matcher = self._grammars.start(compiled, grammar)
        await loop.run_in_executor(self._threads, matcher.allowed, order.generated)  # a resumed reply's replay
        return matcher


def load_compiler(parts: Parts) -> Compiler | None:
    """None if the model has no tokenizer that grammars can be compiled for."""
    try:
        if parts.tokenizer is None:
            raise ValueError("the model has no tokenizer.json")
        grammars = Grammars(read_text(parts.tokenizer), parts.vocabulary)
        return Compiler(grammars, Taster(parts.tokenizer, parts.vocabulary))
    except ValueError as error:
        log.warning("this node cannot enforce grammars: %s", error)
        return None
