"""Asks prefill nodes which parts of long prompts to keep. No I/O or clock."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, pairwise

from router.cluster.attempts import SendToNode
from router.cluster.nodes import NodeRegistry, NodeState
from router.errors import RequestError
from wire.messages import CompressPrompt, PromptCompressed

ASK_AGAIN_S = 2.0
"""A question or its answer may be lost, and a node forgets a question that is not repeated."""

ANSWER_WAIT_S = 300.0
"""For each node that is asked."""

MAX_NODES_ASKED = 2
"""A prompt that kills its scorer must not go through the whole pool."""

MAX_JOBS = 1024
OPENING_TOKENS = 256
"""Prompts that share this many go to one node if others are no freer, since its scorer has their text cached."""

CompressionResult = tuple[int, ...] | RequestError
"""The tokens to read, which are the whole prompt if no node could choose."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class CompressionJob:
    order: CompressPrompt
    patience_s: float  # for a place in a node's queue
    answer: Callable[[CompressionResult], None]

    node: NodeState | None = None
    tried: list[NodeState] = field(default_factory=list)
    deadline: float = 0.0
    ask_at: float = 0.0


class CompressionDispatcher:
    """Each question gets one answer, unless it is withdrawn."""

    def __init__(self, pools: NodeRegistry, send: SendToNode) -> None:
        self._pools = pools
        self._send = send
        self._questions: dict[str, CompressionJob] = {}  # oldest first
        self._open_on: Counter[NodeState] = Counter()
        self._now = 0.0

    def should_compress(self, length: int, needs: set[str]) -> bool:
        """Not for a request that is about to be refused for its fields."""
        if not self._scorers(length):
            return False
        decodes = self._pools.ready("decode")
        return not decodes or any(needs <= node.capabilities for node in decodes)

    def submit(self, question: CompressionJob, now: float) -> None:
        self._now, question.deadline = now, now + question.patience_s
        self._questions[question.order.request] = question
        self._place(question)
        if question.node is None and len(self._questions) > MAX_JOBS:
            self._give_up(question, f"{MAX_JOBS:,} prompts are waiting already")

    def cancel(self, question: CompressionJob) -> None:
        if self._questions.pop(question.order.request, None):
            self._leave_node(question)

    def fail_all(self, error: RequestError) -> None:
        for question in list(self._questions.values()):
            self._end(question, error.copy())

    def receive(self, node: NodeState, message: PromptCompressed) -> None:
        question = self._questions.get(message.request)
        if question is None or question.node is not node:
            return

        tokens = question.order.tokens
        if _is_sound(message.kept, len(tokens)):
            self._end(question, tuple(chain.from_iterable(tokens[start:end] for start, end in message.kept)))
        else:
            self._move(question, "its runs do not fit the prompt" if message.kept else message.detail)
        self._place_waiting()

    def tick(self, now: float) -> None:
        self._now = now
        for question in list(self._questions.values()):
            if question.node is None:
                continue
            if question.node.state != "ready":
                self._move(question, f"it is {question.node.state}")
            elif now >= question.deadline:
                self._move(question, f"it took over {ANSWER_WAIT_S:g} s")
            elif now >= question.ask_at:
                self._put(question, question.node)

        self._place_waiting()
        for question in list(self._questions.values()):
            if question.node is None and now >= question.deadline:
                self._give_up(question, f"no scorer had room for {question.patience_s:g} s")

    def _scorers(self, length: int) -> list[NodeState]:
        return [node for node in self._pools.ready("prefill") if (node.hello.compress_above or length) < length]

    def _place_waiting(self) -> None:
        for question in list(self._questions.values()):
            if question.node is not None:
                continue
            if self._is_full():
                return
            self._place(question)

    def _is_full(self) -> bool:
        scorers = [node for node in self._pools.ready("prefill") if node.hello.compress_above]
        return bool(scorers) and not any(map(self._has_room, scorers))

    def _has_room(self, node: NodeState) -> bool:
        return not node.is_quiet and self._open_on[node] < node.hello.max_requests

    def _place(self, question: CompressionJob) -> None:
        able = [node for node in self._scorers(len(question.order.tokens)) if node not in question.tried]
        if not able or len(question.tried) >= MAX_NODES_ASKED:
            self._give_up(question, "no node is left to score it")
        elif free := list(filter(self._has_room, able)):
            opening = hash(question.order.tokens[:OPENING_TOKENS])
            node = question.node = min(free, key=lambda node: (self._open_on[node], hash((node.hello.node, opening))))
            self._open_on[node] += 1
            question.tried.append(node)
            question.deadline = self._now + ANSWER_WAIT_S
            self._put(question, node)

    def _put(self, question: CompressionJob, node: NodeState) -> None:
        question.ask_at = self._now + ASK_AGAIN_S
        self._send(node, question.order)

    def _move(self, question: CompressionJob, why: str) -> None:
        log.warning("%r did not score %s: %r", question.tried[-1].hello.node, question.order.request, why)
        self._leave_node(question)
        question.deadline = self._now + question.patience_s
        self._place(question)

    def _give_up(self, question: CompressionJob, why: str) -> None:
        log.warning("the prompt of %s is read whole: %s", question.order.request, why)
        self._end(question, question.order.tokens)

    def _end(self, question: CompressionJob, answer: CompressionResult) -> None:
        self.cancel(question)
        question.answer(answer)

    def _leave_node(self, question: CompressionJob) -> None:
        """Even a node that has answered is told, since a repeat of the question may have crossed its answer."""
        if (node := question.node) is not None:
            question.node = None
            self._open_on -= Counter([node])
            self._send(node, CompressPrompt(request=question.order.request))


def _is_sound(runs: tuple[tuple[int, int], ...], length: int) -> bool:
    """They must rise, and include the first token and the last."""
    if not runs or runs[0][0] != 0 or runs[-1][1] != length:
        return False
    return all(start < end for start, end in runs) and all(first[1] <= second[0] for first, second in pairwise(runs))
