"""Shortens long prompts before they ask for leases, so that all that follows sees ordinary ones."""

import asyncio
import time
from dataclasses import replace

from router.errors import RequestError
from router.gate import TokenizedPrompt
from router.selections import CompressionDispatcher, CompressionJob, CompressionResult
from wire.messages import CompressPrompt

SALT_PREFIX = b"compressed:"
"""A plan's salt is empty or a whole digest, so none has the length of one that starts so."""


class PromptCompressor:
    def __init__(self, selections: CompressionDispatcher, patience_s: float) -> None:
        self._selections = selections
        self._patience_s = patience_s

    async def compress(self, id: str, plans: list[TokenizedPrompt]) -> list[TokenizedPrompt]:
        """Leaving, in any way, withdraws what is unanswered."""
        questions: list[CompressionJob] = []
        answers: dict[int, asyncio.Queue[CompressionResult]] = {}
        try:
            for number, plan in enumerate(plans):
                if self._selections.should_compress(len(plan.tokens), set(plan.needs)):
                    order = CompressPrompt.model_construct(request=f"{id}-{number}", tokens=plan.tokens, salt=plan.salt)
                    answers[number] = asyncio.Queue(1)
                    questions.append(CompressionJob(order, self._patience_s, answers[number].put_nowait))
                    self._selections.submit(questions[-1], time.monotonic())
            return [
                _shortened(plan, await answers[number].get()) if number in answers else plan
                for number, plan in enumerate(plans)
            ]
        finally:
            for question in questions:
                self._selections.cancel(question)


def _shortened(plan: TokenizedPrompt, answer: CompressionResult) -> TokenizedPrompt:
    if isinstance(answer, RequestError):
        raise answer
    dropped = len(plan.tokens) - len(answer)
    return replace(plan, tokens=answer, salt=SALT_PREFIX + plan.salt, num_dropped_tokens=dropped) if dropped else plan
