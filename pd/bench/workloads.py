"""Describes which requests a trial sends and when, and generates their prompts.

A workload is a list of conversations, and a single request is a conversation of one turn. A workload holds only lengths
and the names of blocks. A `PromptGenerator` turns those into token ids or words when a request is sent.
"""

import itertools
import math
import random
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from pd.bench.traces import BLOCK_TOKENS, TraceRequest
from pd.errors import StartupError

PromptFormat = Literal["token ids", "low token ids", "text", "chat"]
"""The ways to send a prompt, from the one whose length is most exact to the one that most servers accept."""
Item = TypeVar("Item")

TOKEN_IDS: dict[PromptFormat, range] = {
    "token ids": range(1000, 5000),  # In common vocabularies these are pieces of words, and none is special.
    "low token ids": range(32, 128),
}
SALTED_TOKENS = 8

_WORDS = """time year people way day man thing woman life child world school state family group country problem hand
part place case week company system program question work night point home water room mother area money story fact month
book eye job word business side kind head house service friend father power hour game line end law car city name team
idea body back face level office door health person art war history party result change morning reason girl air"""
WORDS = _WORDS.split()
"""Words that are each one token in common vocabularies."""


@dataclass(frozen=True)
class PromptBlock:
    """A part of a prompt. Blocks with the same name begin with the same tokens, which is how prompts share a prefix."""

    name: str
    num_tokens: int


@dataclass(frozen=True)
class PromptGenerator:
    """Generates each block's tokens. The first SALTED_TOKENS come from the salt, and the rest from the seed.

    So two generators with one seed make almost the same prompts, and yet no prefix cache can match them.
    """

    seed: int = 0
    salt: str = field(default_factory=secrets.token_hex)

    def token_ids(self, blocks: Iterable[PromptBlock], prompt_format: PromptFormat = "token ids") -> list[int]:
        return self._sample(TOKEN_IDS[prompt_format], blocks)

    def text(self, blocks: Iterable[PromptBlock]) -> str:
        return " ".join(self._sample(WORDS, blocks))

    def _sample(self, alphabet: Sequence[Item], blocks: Iterable[PromptBlock]) -> list[Item]:
        items: list[Item] = []
        for block in blocks:
            salted = min(block.num_tokens, SALTED_TOKENS)
            items += random.Random(f"{self.salt} {block.name}").choices(alphabet, k=salted)
            items += random.Random(f"{self.seed} {block.name}").choices(alphabet, k=block.num_tokens - salted)
        return items


@dataclass(frozen=True)
class ConversationTurn:
    """One request of a conversation."""

    blocks: tuple[PromptBlock, ...]  # the new part of the prompt
    prompt_tokens: int  # including the prefix and all earlier turns
    output_tokens: int


@dataclass(frozen=True)
class Conversation:
    """A series of requests, each of which is sent when the one before it has ended."""

    arrival_s: float
    turns: tuple[ConversationTurn, ...]
    prefix: tuple[PromptBlock, ...] = ()  # in a chat, the system message


Workload = Sequence[Conversation]


def synthetic(
    count: int, prompt_tokens: int, output_tokens: int, *, turns: int = 1, prefix_tokens: int = 0, seed: int = 0
) -> Workload:
    """Returns conversations of fixed lengths that share a prefix, and arrive as a Poisson process."""
    rng = random.Random(seed)
    arrivals_s = itertools.accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0)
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
    """Returns a trace's requests as a workload, with every length divided by `shrink`."""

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
    """Scales the arrival times to this mean rate, and so keeps a trace's bursts."""
    if len(workload) == 1:
        return workload
    if not workload[-1].arrival_s:
        raise StartupError(f"all {len(workload)} requests arrive at once, so they have no rate; take more of them")
    span_s = count_requests(workload[:-1]) / requests_per_s
    return [replace(each, arrival_s=each.arrival_s / workload[-1].arrival_s * span_s) for each in workload]


def count_requests(workload: Workload) -> int:
    return sum(len(conversation.turns) for conversation in workload)
