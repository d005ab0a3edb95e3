"""What a backend must do to sample a token, and how its results are read. The random number is fixed here."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from wire.messages import SamplingParams, Token

GREEDY_BELOW = 1e-5
"""A lower temperature counts as zero: dividing by it would overflow."""

NO_TOKEN = -1
"""The id that a sampling kernel writes for a row whose logits are not numbers."""

Bitmask = NDArray[np.uint8]
"""One bit for each token of the vocabulary, set if the token is allowed. Token n has bit n % 8 of byte n // 8."""

_pack_counter = struct.Struct("<QQQ").pack
_unpack_uint64 = struct.Struct("<Q").unpack_from


class RowSampling(NamedTuple):
    """The parameters for sampling from one row of logits.

    Min-p is applied first, then top-k, then top-p to what is left. Among equal logits the lower token id wins.
    """

    temperature: float  # 0: take the likeliest token
    top_k: int  # 0: no limit
    top_p: float
    uniform: float  # in [0, 1): the point at which the kept tokens' cumulative distribution, in id order, is read
    top_logprobs: int
    min_p: float = 0.0
    target_token: int | None = None  # if set, nothing is sampled, and this token's logprob is returned


class Constraint(Protocol):
    """A sequence's grammar, as the engine sees it."""

    def allowed(self, generated: Sequence[int]) -> Bitmask | None:
        """Returns the tokens that may come next, or None if all may.

        It may take any time, as it is called outside the step, by one thread at a time.
        """


class GrammarMask(Protocol):
    """The tokens that a constraint allows at one position. It may still be being computed."""

    allowed: Bitmask | None
    error: BaseException | None

    def wait(self) -> bool:
        """Returns whether `allowed` is known. If it is not, the sampled token must be discarded."""

    def after(self, tokens: Iterable[int]) -> "GrammarMask":
        """Starts the mask for the position that follows these further tokens."""


@dataclass(eq=False)
class LogitsCache:
    """Lasts as long as its sequence, so that the logits processors can keep state for it. Only steps use it."""

    biases: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None


@dataclass(slots=True)
class LogitsContext:
    """What the logits processors (biases, penalties, `min_tokens`, the grammar) need to know about a sequence."""

    sampling: SamplingParams
    tokens: list[int]
    prompt_length: int
    mask: GrammarMask | None = None
    cache: LogitsCache = field(default_factory=LogitsCache)
    draft_tokens: tuple[int, ...] = ()  # accepted draft tokens, which follow `tokens` and are not committed yet

    # Every step asks these of every sequence, so they are worked out once.
    is_biased: bool = field(init=False)
    is_penalized: bool = field(init=False)
    min_length: int = field(init=False)  # Stop tokens are banned while the sequence is shorter than this.

    def __post_init__(self) -> None:
        self.is_biased = bool(self.sampling.logit_bias)
        self.is_penalized = self.sampling.is_penalized
        self.min_length = self.prompt_length + self.sampling.min_tokens

    def with_mask(self, mask: GrammarMask | None, draft_tokens: tuple[int, ...] = ()) -> "LogitsContext":
        """Returns the same sequence's context for one token, which has this mask and follows these draft tokens."""
        return LogitsContext(self.sampling, self.tokens, self.prompt_length, mask, self.cache, draft_tokens)

    def biases(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Returns the ids that have a logit bias, each once, and their biases."""
        if self.cache.biases is None:
            by_id = dict(self.sampling.logit_bias)
            self.cache.biases = np.array(list(by_id), np.int64), np.array(list(by_id.values()), np.float32)
        return self.cache.biases


class SampleRequest(NamedTuple):
    """A request to sample from one row of a forward pass's logits."""

    row: int
    sampling: RowSampling
    context: LogitsContext | None


def sampling_at(sampling: SamplingParams, position: int) -> RowSampling:
    """Returns the parameters for sampling the token at this position.

    The random number depends on the seed, the choice and the position alone, so any node can resume any sequence.
    """
    [bits] = _unpack_uint64(hashlib.sha256(_pack_counter(sampling.seed, sampling.choice, position)).digest())
    uniform = (bits >> 11) * 2.0**-53
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
    return RowSampling(temperature, sampling.top_k, sampling.top_p, uniform, sampling.top_logprobs, sampling.min_p)


def prompt_logprob_of(sampling: SamplingParams, token: int) -> RowSampling:
    """Returns the parameters that ask for a prompt token's logprob instead of a sample."""
    return RowSampling(0.0, 0, 1.0, 0.0, sampling.top_logprobs, target_token=token)


def read_tokens(ids: NDArray[np.int32], logprobs: NDArray[np.float32], top_counts: list[int]) -> list[Token | None]:
    """Returns the tokens in a sampling kernel's results, where a row has the sampled token and then the likeliest."""
    tokens: list[Token | None] = list(map(Token, ids[:, 0].tolist(), logprobs[:, 0].tolist()))
    for row, count in enumerate(top_counts):
        if count:
            top = zip(ids[row, 1 : 1 + count].tolist(), logprobs[row, 1 : 1 + count].tolist(), strict=True)
            tokens[row] = Token(int(ids[row, 0]), float(logprobs[row, 0]), tuple(top))
    for row in (ids[:, 0] == NO_TOKEN).nonzero()[0].tolist():
        tokens[row] = None
    return tokens
