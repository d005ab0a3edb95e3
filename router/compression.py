"""Shortens long prompts before they ask for leases, so that all that follows sees ordinary ones."""

import asyncio
import time
from dataclasses import replace

from router.errors import RequestError
from router.gate import Plan
from router.selections import Answer, Question, Selections
from wire.messages import Select

SALT_PREFIX = b"compressed:"
"""A plan's salt is empty or a whole digest, so none has the length of one that starts so."""


class Compression:
    def __init__(self, selections: Selections, patience_s: float) -> None:
        self._selections = selections
        self._patience_s = patience_s

    async def shorten(self, id: str, plans: list[Plan]) -> list[Plan]:
        """Leaving, in any way, withdraws what is unanswered."""
        questions: list[Question] = []
        answers: dict[int, asyncio.Queue[Answer]] = {}
        try:
            for number, plan in enumerate(plans):
                if self._selections.is_worth_asking(len(plan.prompt), set(plan.needs)):
                    order = Select.model_construct(request=f"{id}-{number}", tokens=plan.prompt, salt=plan.salt)
                    answers[number] = asyncio.Queue(1)
                    questions.append(Question(order, self._patience_s, answers[number].put_nowait))
                    self._selections.ask(questions[-1], time.monotonic())
            return [
                _shortened(plan, await answers[number].get()) if number in answers else plan
                for number, plan in enumerate(plans)
            ]
        finally:
            for question in questions:
                self._selections.withdraw(question)


def _shortened(plan: Plan, answer: Answer) -> Plan:
    if isinstance(answer, RequestError):
        raise answer
    dropped = len(plan.prompt) - len(answer)
    return replace(plan, prompt=answer, salt=SALT_PREFIX + plan.salt, dropped=dropped) if dropped else plan
