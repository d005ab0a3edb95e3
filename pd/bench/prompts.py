"""Makes up prompts of given lengths, as token ids or as words."""

import random
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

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
