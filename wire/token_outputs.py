"""Packs a step's outputs into the arrays of one Tokens message, which the router reads in place.

An array is validated and encoded in one call, which costs a small part of what an object for each token would.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wire.messages import AttemptId, FinishReason, Token, TokenDetails, Tokens


class TokenOutput(NamedTuple):
    """The tokens that one attempt generated in one step."""

    attempt: AttemptId
    first_index: int  # counts generated tokens from 0, across attempts
    tokens: tuple[Token, ...]
    finish: FinishReason | None = None
    used_sparse_kv: bool = False  # True once a token was sampled while some KV pages were left out.

    # These two come only with the first token.
    cached_tokens: int = 0  # the prompt tokens that no node had to compute
    prompt_logprobs: tuple[Token, ...] = ()  # each prompt token but the first, if asked for


def pack_outputs(outputs: Sequence[TokenOutput]) -> Tokens:
    """Returns the message for one or more outputs. A request gets top logprobs for all of its tokens or for none."""
    attempts, first_indices, tokens, *_ = zip(*outputs, strict=True)
    requests, attempt_numbers = zip(*attempts, strict=True)
    ids, logprobs, _ = zip(*[token for own in tokens for token in own], strict=True)
    details = [
        _details(row, output)
        for row, output in enumerate(outputs)
        if output.finish or output.used_sparse_kv or output.first_index == 0 or output.tokens[0].top
    ]
    return Tokens(
        requests=requests,
        attempt_numbers=attempt_numbers,
        first_indices=first_indices,
        counts=tuple(map(len, tokens)),
        ids=ids,
        logprobs=logprobs,
        details=tuple(details),
    )


def _details(row: int, output: TokenOutput) -> TokenDetails:
    return TokenDetails(
        row=row,
        top=tuple(token.top for token in output.tokens),
        finish=output.finish,
        used_sparse_kv=output.used_sparse_kv,
        cached_tokens=output.cached_tokens,
        prompt_logprobs=output.prompt_logprobs,
    )
