"""Dispatches prompt compression to the prefill nodes that have a scoring model.

A node is sent a long prompt, and replies with the ranges of tokens to keep. Compression is best effort: if no node
replies in time, the whole prompt is used.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, pairwise

from router.cluster.attempts import SendToNode
from router.cluster.nodes import NodeRegistry, NodeState
from router.errors import RequestError
from wire.messages import CompressPrompt, PromptCompressed

RESEND_S = 2.0
"""A command is repeated this often. It or its reply may be lost, and a node forgets a command that is not repeated."""

REPLY_TIMEOUT_S = 300.0
"""How long each node has to reply."""

MAX_NODES_TRIED = 2
"""A prompt that crashes a scoring model must not be sent to the whole pool."""

MAX_JOBS = 1024
AFFINITY_TOKENS = 256
"""Among equally busy nodes, prompts that share this many first tokens go to the same one, which has them cached."""

CompressionResult = tuple[int, ...] | RequestError
"""The tokens to prefill, or an error. They are the whole prompt if no node could compress it."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class CompressionJob:
    """One prompt to compress. `node` is None while the job waits for a node with room."""

    command: CompressPrompt
    queue_timeout_s: float  # how long it may wait for a node with room
    on_result: Callable[[CompressionResult], None]

    node: NodeState | None = None
    tried: list[NodeState] = field(default_factory=list)
    deadline: float = 0.0
    resend_at: float = 0.0


class CompressionDispatcher:
    """Queues compression jobs and sends them to nodes. Each job gets exactly one result, unless it is cancelled."""

    def __init__(self, registry: NodeRegistry, send: SendToNode) -> None:
        self._registry = registry
        self._send = send
        self._jobs: dict[str, CompressionJob] = {}  # oldest first
        self._num_jobs_on: Counter[NodeState] = Counter()
        self._now = 0.0

    def should_compress(self, length: int, needs: set[str]) -> bool:
        """Returns True if some node compresses prompts of this length.

        It returns False for a request that is about to be refused because no decode node has what it needs.
        """
        if not self._scorers(length):
            return False
        decodes = self._registry.ready("decode")
        return not decodes or any(needs <= node.capabilities for node in decodes)

    def submit(self, job: CompressionJob, now: float) -> None:
        self._now = now
        job.deadline = now + job.queue_timeout_s
        self._jobs[job.command.request] = job
        self._place(job)
        if job.node is None and len(self._jobs) > MAX_JOBS:
            self._give_up(job, f"{MAX_JOBS:,} prompts are waiting already")

    def cancel(self, job: CompressionJob) -> None:
        if self._jobs.pop(job.command.request, None):
            self._leave_node(job)

    def fail_all(self, error: RequestError) -> None:
        for job in list(self._jobs.values()):
            self._end(job, error.copy())

    def receive(self, node: NodeState, message: PromptCompressed) -> None:
        job = self._jobs.get(message.request)
        if job is None or job.node is not node:
            return

        tokens = job.command.tokens
        if _are_valid_ranges(message.kept, len(tokens)):
            self._end(job, tuple(chain.from_iterable(tokens[start:end] for start, end in message.kept)))
        else:
            self._try_another_node(job, "its ranges do not fit the prompt" if message.kept else message.detail)
        self._place_waiting()

    def tick(self, now: float) -> None:
        """Repeats commands, moves jobs off lost or slow nodes, and gives up on jobs that have waited too long."""
        self._now = now
        for job in list(self._jobs.values()):
            if job.node is None:
                continue
            if job.node.state != "ready":
                self._try_another_node(job, f"it is {job.node.state}")
            elif now >= job.deadline:
                self._try_another_node(job, f"it took over {REPLY_TIMEOUT_S:g} s")
            elif now >= job.resend_at:
                self._send_command(job, job.node)

        self._place_waiting()
        for job in list(self._jobs.values()):
            if job.node is None and now >= job.deadline:
                self._give_up(job, f"no scorer had room for {job.queue_timeout_s:g} s")

    def _scorers(self, length: int) -> list[NodeState]:
        """Returns the ready nodes that compress prompts of this length."""
        return [node for node in self._registry.ready("prefill") if (node.hello.compress_above or length) < length]

    def _place_waiting(self) -> None:
        for job in list(self._jobs.values()):
            if job.node is not None:
                continue
            if self._is_full():
                return
            self._place(job)

    def _is_full(self) -> bool:
        scorers = [node for node in self._registry.ready("prefill") if node.hello.compress_above]
        return bool(scorers) and not any(map(self._has_room, scorers))

    def _has_room(self, node: NodeState) -> bool:
        return not node.is_quiet and self._num_jobs_on[node] < node.hello.max_requests

    def _place(self, job: CompressionJob) -> None:
        """Sends the job to the least busy node that has not had it.

        The job keeps waiting if all such nodes are full.
        """
        untried = [node for node in self._scorers(len(job.command.tokens)) if node not in job.tried]
        if not untried or len(job.tried) >= MAX_NODES_TRIED:
            self._give_up(job, "no node is left to score it")
        elif free := list(filter(self._has_room, untried)):
            prefix_hash = hash(job.command.tokens[:AFFINITY_TOKENS])
            node = min(free, key=lambda node: (self._num_jobs_on[node], hash((node.hello.node, prefix_hash))))
            job.node = node
            self._num_jobs_on[node] += 1
            job.tried.append(node)
            job.deadline = self._now + REPLY_TIMEOUT_S
            self._send_command(job, node)

    def _send_command(self, job: CompressionJob, node: NodeState) -> None:
        job.resend_at = self._now + RESEND_S
        self._send(node, job.command)

    def _try_another_node(self, job: CompressionJob, why: str) -> None:
        log.warning("%r did not score %s: %r", job.tried[-1].hello.node, job.command.request, why)
        self._leave_node(job)
        job.deadline = self._now + job.queue_timeout_s
        self._place(job)

    def _give_up(self, job: CompressionJob, why: str) -> None:
        log.warning("the prompt of %s is prefilled whole: %s", job.command.request, why)
        self._end(job, job.command.tokens)

    def _end(self, job: CompressionJob, result: CompressionResult) -> None:
        self.cancel(job)
        job.on_result(result)

    def _leave_node(self, job: CompressionJob) -> None:
        """Cancels the job on its node.

        That is needed even after a reply, since a repeated command may have reached the node after it replied.
        """
        node = job.node
        if node is not None:
            job.node = None
            self._num_jobs_on -= Counter([node])
            self._send(node, CompressPrompt(request=job.command.request))


def _are_valid_ranges(ranges: tuple[tuple[int, int], ...], length: int) -> bool:
    """Returns True if the ranges are in order, do not overlap, and include the first token and the last."""
    if not ranges or ranges[0][0] != 0 or ranges[-1][1] != length:
        return False
    are_in_order = all(first[1] <= second[0] for first, second in pairwise(ranges))
    return are_in_order and all(start < end for start, end in ranges)
