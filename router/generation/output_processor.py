"""Turns one choice's tokens into text: it detokenizes them, applies the stop strings, and parses the result."""

from dataclasses import dataclass, field
from typing import Literal

from router.cluster.request import Generated
from router.query import Chat, Query
from router.text.parsers.markers import MarkerMatcher
from router.text.parsers.reply import ParserConfig, ReplyParser
from router.text.parsers.stream import TextDelta
from router.text.vocabulary import Detokenizer, Vocabulary
from wire.messages import FinishReason, Token


@dataclass(slots=True)
class OutputToken:
    """A token as the reply's logprobs show it. The first token of an echoed prompt has no logprobs."""

    id: int
    logprobs: Token | None
    offset: int  # where its text starts in the choice's text


@dataclass(slots=True)
class ChoiceDelta:
    """What one choice has gained: its new tokens, their parsed text, and at the end the reason why it finished."""

    choice: int
    num_tokens: int = 0
    parts: list[TextDelta] = field(default_factory=list)
    tokens: list[OutputToken] = field(default_factory=list)  # only if the query asks for logprobs
    finish: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None


class OutputProcessor:
    """Holds the detokenizer, the stop-string matcher and the parser of one choice."""

    def __init__(self, index: int, query: Query, parser_config: ParserConfig, vocabulary: Vocabulary) -> None:
        self.index = index
        self.num_generated = 0
        self._query = query
        self._vocabulary = vocabulary
        self._offset = 0

        hidden = vocabulary.special_tokens_except(parser_config.markup) if query.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(vocabulary, hidden, starts_text=_starts_text(query, index, hidden))
        self._stop_matcher = MarkerMatcher(query.stops.strings)
        self._parser = ReplyParser(parser_config)
        self._has_logprobs = query.top_logprobs is not None
        self._only_detokenizes = not (self._has_logprobs or query.stops.strings or parser_config.markup)

    def echo(self, prompt: tuple[int, ...], text: str | None, prompt_logprobs: tuple[Token, ...]) -> ChoiceDelta:
        """Returns the prompt as the start of the reply.

        `text` is the client's own text, or None if it sent token ids.
        """
        delta = ChoiceDelta(self.index, len(prompt))
        texts = []
        detokenizer = Detokenizer(self._vocabulary, frozenset(), starts_text=True)
        for position, token in enumerate(prompt):
            if self._has_logprobs:
                logprobs = prompt_logprobs[position - 1] if prompt_logprobs and position else None
                delta.tokens.append(OutputToken(token, logprobs, self._offset))
            texts.append(detokenizer.add(token))
            self._offset += len(texts[-1])
        if text is None:
            text = "".join(texts) + detokenizer.finish()
        delta.parts.append(TextDelta("content", text))
        return delta

    def process(self, event: Generated) -> ChoiceDelta:
        """Returns the delta for new tokens. Tokens after a stop string are dropped."""
        if self._query.max_tokens == 0:
            return ChoiceDelta(self.index, finish="length")
        if self._only_detokenizes and event.finish is None:
            text = ""
            for token in event.tokens:
                text += self._detokenizer.add(token)
            self.num_generated += len(event.tokens)
            return ChoiceDelta(self.index, len(event.tokens), [TextDelta("content", text)], [])

        delta = ChoiceDelta(self.index)
        for position, token in enumerate(event.tokens):
            if self._has_logprobs:
                delta.tokens.append(OutputToken(token, event.with_logprobs(position), self._offset))
            self._process_token(delta, token, event.finish if position == len(event.tokens) - 1 else None)
            if delta.finish is not None:
                break
        return delta

    def _process_token(self, delta: ChoiceDelta, token: int, finish: FinishReason | None) -> None:
        stops = self._query.stops
        self.num_generated += 1
        delta.num_tokens += 1

        text = "" if finish == "stop" and not stops.include_in_output else self._detokenizer.add(token)
        text += self._detokenizer.finish() if finish else ""
        self._offset += len(text)

        if stops.strings and self.num_generated > self._query.min_tokens:
            text, delta.stop_reason = self._stop_matcher.scan(text)
        if isinstance(delta.stop_reason, str):
            text += delta.stop_reason if stops.include_in_output else ""
            finish = "stop"
        elif finish is not None:
            text += self._stop_matcher.held
            delta.stop_reason = token if token in stops.tokens else None

        delta.parts += self._parser.feed(text, last=finish is not None)
        delta.finish = "tool_calls" if finish == "stop" and self._parser.has_complete_tool_calls else finish


def _starts_text(query: Query, index: int, hidden: frozenset[int]) -> bool:
    """Returns True if the reply starts a text of its own: a new message, or the completion of an empty prompt."""
    if query.structured_output is not None:  # The grammar has counted a leading space as part of the reply.
        return False
    prompt = query.prompts[index // query.n]
    if isinstance(prompt, Chat):
        return prompt.add_generation_prompt
    if isinstance(prompt, str):
        return not prompt
    return not query.echo and hidden.issuperset(prompt)
