"""Formats the deltas of a generation as OpenAI's responses and stream chunks."""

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
_BYTES_PER_TOKEN_WITH_LOGPROBS = 64


class ResponseBuilder(ABC):
    """Formats one reply, either whole or as chunks. A subclass supplies what differs between chats and completions."""

    id_prefix: str
    response_object: str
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

    def full_response(self, deltas: list[ChoiceDelta]) -> Json:
        """Joins all the deltas into a non-streaming response."""
        joined = [ChoiceDelta(index) for index in range(self._generation.num_choices)]
        for delta in deltas:
            whole = joined[delta.choice]
            whole.tokens += delta.tokens
            whole.parts += delta.parts
            whole.finish = delta.finish
            whole.stop_reason = delta.stop_reason
        choices = [self._choice(delta) | self._full_text(delta) for delta in joined]
        return self._envelope(self.response_object, choices) | {"usage": self._usage()}

    def full_response_json(self, deltas: list[ChoiceDelta]) -> bytes:
        """Encodes the response with the pure-Python encoder.

        `json.dumps` would hold the GIL, and stall every stream, until it ends.
        """
        text = io.StringIO()
        json.dump(self.full_response(deltas), text)
        return text.getvalue().encode()

    def work_size(self, deltas: list[ChoiceDelta]) -> int:
        """Estimates the work of formatting these deltas, as the size in bytes of a prompt that takes as long."""
        tokens = sum([delta.num_tokens for delta in deltas])
        return tokens * (_BYTES_PER_TOKEN_WITH_LOGPROBS if self.shows_logprobs else _BYTES_PER_TOKEN)

    def first_chunks(self) -> list[Json]:
        """Returns the chunks that a stream starts with, before any token."""
        return []

    def chunk(self, delta: ChoiceDelta) -> Json:
        chunk = self._chunk([self._choice(delta) | self._chunk_text(delta)])
        return chunk | {"usage": self._usage()} if self.counts_in_each_chunk else chunk

    def last_chunks(self) -> list[Json]:
        """Returns the chunks that a stream ends with: the usage, if it was asked for."""
        return [self._chunk([]) | {"usage": self._usage()}] if self._streams_usage else []

    @property
    @abstractmethod
    def shows_logprobs(self) -> bool: ...

    @abstractmethod
    def _full_text(self, delta: ChoiceDelta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: ChoiceDelta) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[OutputToken]) -> Json | None: ...

    def _choice(self, delta: ChoiceDelta) -> Json:
        ending = {"finish_reason": delta.finish, "stop_reason": delta.stop_reason}
        return {"index": delta.choice, "logprobs": self._logprobs(delta.tokens)} | ending

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.chunk_object, choices)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        fields: Json = {"id": self._id, "object": kind, "created": self._created, "model": self._model.name}
        fields["choices"] = choices
        return fields | {"lossy": self._generation.lossy} if self._generation.lossy else fields

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._model.vocabulary.name(token)


class ChatResponseBuilder(ResponseBuilder):
    """Formats the replies of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(
        self, body: GenerationBody, model: ModelTokenizer, generation: Generation, *, force_usage: bool
    ) -> None:
        super().__init__(body, model, generation, force_usage=force_usage)
        self._num_calls: Counter[int] = Counter()  # by choice

    @property
    def shows_logprobs(self) -> bool:
        return self._body.logprobs

    def first_chunks(self) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | first]) for index in range(self._generation.num_choices)]

    def _chunk(self, choices: list[Json]) -> Json:
        return super()._chunk(choices) | ({"usage": None} if self._streams_usage else {})

    def _full_text(self, delta: ChoiceDelta) -> Json:
        message = self._message_fields(delta)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if message else "", "refusal": None} | message}

    def _chunk_text(self, delta: ChoiceDelta) -> Json:
        return {"delta": self._message_fields(delta) or {"content": ""}}

    def _message_fields(self, delta: ChoiceDelta) -> Json:
        """Returns the content, the reasoning and the tool calls of a delta.

        It numbers the tool calls as it goes, so it must be called only once for each delta.
        """
        message: Json = {}
        if content := _text(delta, "content"):
            message["content"] = content
        if reasoning := _text(delta, "reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning

        calls: list[Json] = []
        for kind, text in delta.parts:
            index = self._num_calls[delta.choice]
            if kind == "call":
                self._num_calls[delta.choice] += 1
                name = f"call_{self._generation.id}_{delta.choice}_{index}"
                calls.append(
                    {"index": index, "id": name, "type": "function", "function": {"name": text, "arguments": ""}}
                )
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                calls.append({"index": index - 1, "function": {"arguments": text}})
        return message | {"tool_calls": calls} if calls else message

    def _logprobs(self, tokens: list[OutputToken]) -> Json | None:
        if not self.shows_logprobs:
            return None
        content = [
            self._logprob_entry(token.id, token.logprob)
            | {"top_logprobs": [self._logprob_entry(*other) for other in token.top]}
            for token in (output.logprobs for output in tokens)
            if token is not None
        ]
        return {"content": content, "refusal": None}

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        token_bytes = list(self._model.vocabulary.token_bytes(token))
        return {"token": self._token_name(token), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": token_bytes}


class CompletionResponseBuilder(ResponseBuilder):
    """Formats the replies of /v1/completions."""

    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"
    _body: CompletionBody

    @property
    def shows_logprobs(self) -> bool:
        return self._body.logprobs is not None

    def _full_text(self, delta: ChoiceDelta) -> Json:
        return {"text": _text(delta, "content")}

    def _chunk_text(self, delta: ChoiceDelta) -> Json:
        return self._full_text(delta)

    def _logprobs(self, tokens: list[OutputToken]) -> Json | None:
        if not self.shows_logprobs:
            return None
        scored = [output.logprobs for output in tokens]
        return {
            "tokens": [self._token_name(output.id) for output in tokens],
            "token_logprobs": [token and max(token.logprob, _LOWEST_LOGPROB) for token in scored],
            "top_logprobs": [
                token and self._logprobs_by_name((*token.top, (token.id, token.logprob))) for token in scored
            ],
            "text_offset": [output.offset for output in tokens],
        }

    def _logprobs_by_name(self, logprobs: tuple[tuple[int, float], ...]) -> Json:
        return {self._token_name(token): max(logprob, _LOWEST_LOGPROB) for token, logprob in logprobs}


def _text(delta: ChoiceDelta, kind: str) -> str:
    return "".join([part.text for part in delta.parts if part.kind == kind])
