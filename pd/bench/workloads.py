"""What to ask, and when. A workload is a list of conversations, and a lone request is one of a single turn."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pd.bench.prompts import PromptBlock
from pd.bench.traces import BLOCK_TOKENS, TraceRequest
from pd.errors import StartupError


@dataclass(frozen=True)
class ConversationTurn:
    blocks: tuple[PromptBlock, ...]  # what it adds to the conversation
    prompt_tokens: int  # with all that came before
    output_tokens: int


@dataclass(frozen=True)
class Conversation:
    arrival_s: float
    turns: tuple[ConversationTurn, ...]
    prefix: tuple[PromptBlock, ...] = ()  # in a chat, the system message


Workload = Sequence[Conversation]


def synthetic(
    count: int, prompt_tokens: int, output_tokens: int, *, turns: int = 1, prefix_tokens: int = 0, seed: int = 0
) -> Workload:
    """Conversations of fixed lengths that share a prefix, and arrive as a Poisson process."""
    draw = random.Random(seed)
    arrivals_s = itertools.accumulate((draw.expovariate(1) for _ in range(count - 1)), initial=0.0)
    prefix = (PromptBlock("prefix", prefix_tokens),) if prefix_tokens else ()

    def turn(conversation: int, number: int) -> ConversationTurn:
        before = prefix_tokens + number * (prompt_tokens + output_tokens)
        return ConversationTurn(
            (PromptBlock(f"{conversation}.{number}", prompt_tokens),), before + prompt_tokens, output_tokens
        )

    return [
        Conversation(arrival_s, tuple(turn(index, number) for number in range(turns)), prefix)
        for index, arrival_s in enumerate(arrivals_s)
    ]


def replay(trace: Sequence[TraceRequest], shrink: int = 1) -> Workload:
    """A trace's requests, with every length divided by `shrink`."""

    def turn(index: int, request: TraceRequest) -> ConversationTurn:
        tokens = math.ceil(request.prompt_tokens / shrink)
        edges = [min(tokens, number * BLOCK_TOKENS // shrink) for number in range(len(request.block_ids))] + [tokens]
        shared = zip(request.block_ids, itertools.pairwise(edges), strict=True)
        blocks = tuple(PromptBlock(f"hash {name}", end - start) for name, (start, end) in shared)
        return ConversationTurn(
            blocks or (PromptBlock(str(index), tokens),), tokens, math.ceil(request.output_tokens / shrink)
        )

    return [Conversation(request.arrival_s, (turn(index, request),)) for index, request in enumerate(trace)]


def at_rate(workload: Workload, requests_per_s: float) -> Workload:
    """Stretches the arrivals to this mean rate. Bursts stay bursts."""
    if len(workload) == 1:
        return workload
    if not workload[-1].arrival_s:
        raise StartupError(f"all {len(workload)} requests arrive at once, so they have no rate; take more of them")
    span_s = count_requests(workload[:-1]) / requests_per_s
    return [replace(each, arrival_s=each.arrival_s / workload[-1].arrival_s * span_s) for each in workload]


def count_requests(workload: Workload) -> int:
    return sum(len(conversation.turns) for conversation in workload)
