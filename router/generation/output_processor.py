"""One choice of a reply: from its tokens to text, through the stop strings and the parser."""

from dataclasses import dataclass, field
from typing import Literal

from router.query import Chat, Query
from router.text.parsers.markers import MarkerMatcher
from router.text.parsers.reply import ParserConfig, ReplyParser
from router.text.parsers.stream import TextDelta
from router.text.vocabulary import Detokenizer, Vocabulary
from wire.messages import FinishReason, Token


@dataclass(slots=True)
class OutputToken:
    """A token, for logprobs. The first of an echoed prompt has none."""

    id: int
    logprobs: Token | None
    offset: int  # where its text starts


@dataclass(slots=True)
class ChoiceDelta:
    choice: int
    tokens: list[OutputToken] = field(default_factory=list)
    deltas: list[TextDelta] = field(default_factory=list)
    finish: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None


class OutputProcessor:
    def __init__(self, index: int, query: Query, expected: ParserConfig, vocabulary: Vocabulary) -> None:
        self.index = index
        self.num_generated = 0
        self._query = query
        self._vocabulary = vocabulary
        self._offset = 0

        hidden = vocabulary.special_tokens_except(expected.markup) if query.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(vocabulary, hidden, starts_text=_starts_text(query, index, hidden))
        self._stops = MarkerMatcher(query.stops.strings)
        self._parser = ReplyParser(expected)

    def echo(self, prompt: tuple[int, ...], text: str | None, scores: tuple[Token, ...]) -> ChoiceDelta:
        piece, spelled = ChoiceDelta(self.index), []
        detokenizer = Detokenizer(self._vocabulary, frozenset(), starts_text=True)
        for position, token in enumerate(prompt):
            piece.tokens.append(OutputToken(token, scores[position - 1] if scores and position else None, self._offset))
            spelled.append(detokenizer.add(token))
            self._offset += len(spelled[-1])
        piece.deltas.append(TextDelta("content", "".join(spelled) + detokenizer.finish() if text is None else text))
        return piece

    def process(self, tokens: tuple[Token, ...], finish: FinishReason | None) -> ChoiceDelta:
        """Tokens after a stop string are dropped."""
        piece = ChoiceDelta(self.index)
        if self._query.max_tokens == 0:
            piece.finish = "length"
        for count, token in enumerate(tokens, 1):
            if piece.finish is None:
                self._read_token(piece, token, finish if count == len(tokens) else None)
        return piece

    def _read_token(self, piece: ChoiceDelta, token: Token, finish: FinishReason | None) -> None:
        stops = self._query.stops
        self.num_generated += 1
        piece.tokens.append(OutputToken(token.id, token, self._offset))

        text = "" if finish == "stop" and not stops.include_in_output else self._detokenizer.add(token.id)
        text += self._detokenizer.finish() if finish else ""
        self._offset += len(text)

        if stops.strings and self.num_generated > self._query.min_tokens:
            text, piece.stop_reason = self._stops.scan(text)
        if isinstance(piece.stop_reason, str):
            text, finish = text + (piece.stop_reason if stops.include_in_output else ""), "stop"
        elif finish is not None:
            text += self._stops.held
            piece.stop_reason = token.id if token.id in stops.tokens else None

        piece.deltas += self._parser.feed(text, last=finish is not None)
        piece.finish = "tool_calls" if finish == "stop" and self._parser.has_complete_tool_calls else finish


def _starts_text(query: Query, index: int, hidden: frozenset[int]) -> bool:
    """True if the reply is a text of its own: a new message, or the completion of a prompt without any text."""
    if query.structured_output is not None:  # The grammar has counted a leading space as part of the reply.
        return False
    prompt = query.prompts[index // query.n]
    if isinstance(prompt, Chat):
        return prompt.add_generation_prompt
    if isinstance(prompt, str):
        return not prompt
    return not query.echo and hidden.issuperset(prompt)
