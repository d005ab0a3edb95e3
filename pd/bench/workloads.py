"""Makes up prompts of given lengths, as token ids or as words.

What to ask, and when. A workload is a list of conversations, and a lone request is one of a single turn.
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
"""Each is one token in common vocabularies."""


@dataclass(frozen=True)
class PromptBlock:
    """A stretch of a prompt. Blocks with one name begin with the same tokens."""

    name: str
    tokens: int


@dataclass(frozen=True)
class PromptGenerator:
    """The seed gives each block's tokens, but for the first few, which the salt gives.

    So two writers with one seed write all but the same prompts, and yet no prefix cache can match them.
    """

    seed: int = 0
    salt: str = field(default_factory=secrets.token_hex)

    def token_ids(self, blocks: Iterable[PromptBlock], form: PromptFormat = "token ids") -> list[int]:
        return self._draw(TOKEN_IDS[form], blocks)

    def text(self, blocks: Iterable[PromptBlock]) -> str:
        return " ".join(self._draw(WORDS, blocks))

    def _draw(self, alphabet: Sequence[Item], blocks: Iterable[PromptBlock]) -> list[Item]:
        drawn: list[Item] = []
        for block in blocks:
            salted = min(block.tokens, SALTED_TOKENS)
            drawn += random.Random(f"{self.salt} {block.name}").choices(alphabet, k=salted)
            drawn += random.Random(f"{self.seed} {block.name}").choices(alphabet, k=block.tokens - salted)
        return drawn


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
