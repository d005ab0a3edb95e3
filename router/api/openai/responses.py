"""Shapes the pieces of a generation into OpenAI's replies, chunks and errors."""

import io
import json
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from router.api.openai.requests import ChatBody, CompletionBody, GenerationBody
from router.generation.generation import Generation
from router.generation.output_processor import ChoiceDelta, OutputToken
from router.text.model import ModelTokenizer

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity.
_BYTES_PER_TOKEN = 4
_BYTES_PER_SCORED_TOKEN = 64


class ResponseBuilder(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: GenerationBody, model: ModelTokenizer, generation: Generation, *, force_usage: bool
    ) -> None:
        self._body = body
        self._model = model
        self._generation = generation
        self._created = int(time.time())
        self._id = body.rid or f"{self.id_prefix}-{body.request_id or generation.id}"
        self._streams_usage = force_usage or body.stream_options.include_usage
        self.counts_in_each_chunk = self._streams_usage and body.stream_options.continuous_usage_stats

    def full_response(self, pieces: list[ChoiceDelta]) -> Json:
        joined = [ChoiceDelta(index) for index in range(self._generation.num_choices)]
        for piece in pieces:
            whole = joined[piece.choice]
            whole.tokens += piece.tokens
            whole.deltas += piece.deltas
            whole.finish, whole.stop_reason = piece.finish, piece.stop_reason
        choices = [self._choice(piece) | self._whole_text(piece) for piece in joined]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def full_response_json(self, pieces: list[ChoiceDelta]) -> bytes:
        """Encodes the whole reply in Python. `json.dumps` would hold the GIL, and stop every stream, until it ends."""
        text = io.StringIO()
        json.dump(self.full_response(pieces), text)
        return text.getvalue().encode()

    def work_size(self, pieces: list[ChoiceDelta]) -> int:
        """The work of shaping these pieces, as the bytes of a prompt that take about as long."""
        tokens = sum([len(piece.tokens) for piece in pieces])
        return tokens * (_BYTES_PER_SCORED_TOKEN if self.shows_logprobs else _BYTES_PER_TOKEN)

    def first_chunks(self) -> list[Json]:
        return []

    def chunk(self, piece: ChoiceDelta) -> Json:
        chunk = self._chunk([self._choice(piece) | self._chunk_text(piece)])
        return chunk | {"usage": self._usage()} if self.counts_in_each_chunk else chunk

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._streams_usage else []

    @property
    def lossy(self) -> tuple[str, ...]:
        return self._generation.lossy

    @property
    @abstractmethod
    def shows_logprobs(self) -> bool: ...

    @abstractmethod
    def _whole_text(self, piece: ChoiceDelta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, piece: ChoiceDelta) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[OutputToken]) -> Json | None: ...

    def _choice(self, piece: ChoiceDelta) -> Json:
        ending = {"finish_reason": piece.finish, "stop_reason": piece.stop_reason}
        return {"index": piece.choice, "logprobs": self._logprobs(piece.tokens)} | ending

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.chunk_object, choices)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        fields: Json = {"id": self._id, "object": kind, "created": self._created, "model": self._model.name}
        fields["choices"] = choices
        return fields | {"lossy": self.lossy} if self.lossy else fields

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._model.vocabulary.name(token)


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(
        self, body: GenerationBody, model: ModelTokenizer, generation: Generation, *, force_usage: bool
    ) -> None:
        super().__init__(body, model, generation, force_usage=force_usage)
        self._calls: Counter[int] = Counter()  # by choice

    @property
    def shows_logprobs(self) -> bool:
        return self._body.logprobs

    def first_chunks(self) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | first]) for index in range(self._generation.num_choices)]

    def _chunk(self, choices: list[Json]) -> Json:
        return super()._chunk(choices) | ({"usage": None} if self._streams_usage else {})

    def _whole_text(self, piece: ChoiceDelta) -> Json:
        said = self._delta(piece)
        for call in said.get("tool_calls", ()):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if said else "", "refusal": None} | said}

    def _chunk_text(self, piece: ChoiceDelta) -> Json:
        return {"delta": self._delta(piece) or {"content": ""}}

    def _delta(self, piece: ChoiceDelta) -> Json:
        said: Json = {}
        if content := _text(piece, "content"):
            said["content"] = content
        if reasoning := _text(piece, "reasoning"):
            said["reasoning"] = said["reasoning_content"] = reasoning

        calls: list[Json] = []
        for kind, text in piece.deltas:
            index = self._calls[piece.choice]
            if kind == "call":
                self._calls[piece.choice] += 1
                name = f"call_{self._generation.id}_{piece.choice}_{index}"
                calls.append(
                    {"index": index, "id": name, "type": "function", "function": {"name": text, "arguments": ""}}
                )
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                calls.append({"index": index - 1, "function": {"arguments": text}})
        return said | {"tool_calls": calls} if calls else said

    def _logprobs(self, tokens: list[OutputToken]) -> Json | None:
        if not self.shows_logprobs:
            return None
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*other) for other in token.top]}
            for token in (shown.logprobs for shown in tokens)
            if token is not None
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = list(self._model.vocabulary.token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": spelling}


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    @property
    def shows_logprobs(self) -> bool:
        return self._body.logprobs is not None

    def _whole_text(self, piece: ChoiceDelta) -> Json:
        return {"text": _text(piece, "content")}

    def _chunk_text(self, piece: ChoiceDelta) -> Json:
        return self._whole_text(piece)

    def _logprobs(self, tokens: list[OutputToken]) -> Json | None:
        if not self.shows_logprobs:
            return None
        scored = [shown.logprobs for shown in tokens]
        return {
            "tokens": [self._name(shown.id) for shown in tokens],
            "token_logprobs": [token and max(token.logprob, _LOWEST_LOGPROB) for token in scored],
            "top_logprobs": [token and self._by_name((*token.top, (token.id, token.logprob))) for token in scored],
            "text_offset": [shown.offset for shown in tokens],
        }

    def _by_name(self, logprobs: tuple[tuple[int, float], ...]) -> Json:
        return {self._name(token): max(logprob, _LOWEST_LOGPROB) for token, logprob in logprobs}


def _text(piece: ChoiceDelta, kind: str) -> str:
    return "".join([delta.text for delta in piece.deltas if delta.kind == kind])
