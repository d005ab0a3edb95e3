"""Compiles grammars with llguidance, and says which tokens they allow."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from pd.errors import GrammarError
from wire.messages import Grammar

_DIAGNOSTICS = re.compile(r"\n +\d+ \||<state>|<backtrace>|<grammar>")


class Grammars:
    def __init__(self, tokenizer_json: str, vocabulary: int) -> None:
        """Raises ValueError for a tokenizer that llguidance cannot read."""
        self._tokenizer = LLTokenizer(tokenizer_json, n_vocab=vocabulary)

    def start(self, compiled: LLMatcher, grammar: Grammar) -> "Matcher":
        return Matcher(compiled, grammar, self._tokenizer.eos_tokens)

    def compile(self, source: str) -> LLMatcher:
        """It may take seconds, and releases the GIL."""
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        _check(matcher)
        trial = matcher.deep_copy()  # Some grammars are found too complex only at their first mask.
        trial.compute_bitmask()
        _check(trial)
        return matcher


class Matcher:
    """Catches up with whatever has been generated, here or on other nodes. One thread at a time may ask."""

    def __init__(self, compiled: LLMatcher, grammar: Grammar, guessed_ends: list[int]) -> None:
        self._compiled = compiled
        self._grammar = grammar
        self._guessed_ends = guessed_ends
        self._begin()

    def _begin(self) -> None:
        self._matcher = self._compiled.deep_copy()
        self._is_thinking = self._grammar.is_thinking
        self._taken = 0

    def allowed(self, generated: Sequence[int]) -> NDArray[np.bool_] | None:
        if len(generated) < self._taken:  # A step that drew several tokens has failed, and is run again.
            self._begin()
        opening, closing = self._grammar.thinking or (None, None)
        for index in range(self._taken, len(generated)):
            if self._is_thinking or (index == 0 and generated[index] == opening):
                self._is_thinking = generated[index] != closing
            else:
                self._matcher.consume_token(generated[index])
        self._taken = len(generated)
        if self._is_thinking:
            return None

        allowed: NDArray[np.bool_] = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        _check(self._matcher)
        if self._matcher.is_accepting():  # llguidance only guesses at which tokens end a reply.
            allowed[self._guessed_ends] = False
            allowed[list(self._grammar.end_tokens)] = True
        if opening is not None and not generated:
            allowed[opening] = True
        return allowed


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(" ".join(_DIAGNOSTICS.split(matcher.get_error())[0].split())[:300])
