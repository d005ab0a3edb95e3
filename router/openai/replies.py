"""Shapes pieces of text into OpenAI's replies, chunks and errors."""

import time
from abc import ABC, abstractmethod
from typing import Any

from router.errors import RequestError
from router.generation import Generation, Piece
from router.openai.bodies import Body, ChatBody, CompletionBody
from router.text.model import TextModel

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity.


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 and error.status != 501 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model: TextModel, generation: Generation) -> None:
        self._body = body
        self._model = model
        self._generation = generation
        self._created = int(time.time())
        self._tokens = 0

    def whole(self, pieces: list[Piece]) -> Json:
        choice = self._choice(pieces) | self._whole_text(_text(pieces))
        return self._envelope(self.whole_object, [choice]) | {"usage": self._usage()}

    def opening(self) -> list[Json]:
        return []

    def chunk(self, pieces: list[Piece]) -> Json:
        return self._chunk([self._choice(pieces) | self._chunk_text(_text(pieces))])

    def closing(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._body.stream_options.include_usage else []

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: list[Piece]) -> Json | None: ...

    def _choice(self, pieces: list[Piece]) -> Json:
        self._tokens += len(pieces)
        return {"index": 0, "logprobs": self._logprobs(pieces), "finish_reason": pieces[-1].finish}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._envelope(self.chunk_object, choices)
        return chunk | {"usage": None} if self._body.stream_options.include_usage else chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        name = f"{self.id_prefix}-{self._generation.id}"
        return {"id": name, "object": kind, "created": self._created, "model": self._model.name, "choices": choices}

    def _usage(self) -> Json:
        prompt = self._generation.prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}

    def _name(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        spelling = self._model.vocabulary.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if not self._body.logprobs:
            return None
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*other) for other in token.top]}
            for token in (piece.token for piece in pieces)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = list(self._model.vocabulary.token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": spelling}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody
    _offset = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if self._body.logprobs is None:
            return None
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in pieces:
            token = piece.token
            shown = (*token.top, (token.id, token.logprob))
            columns["tokens"].append(self._name(token.id))
            columns["token_logprobs"].append(max(token.logprob, _LOWEST_LOGPROB))
            columns["top_logprobs"].append({self._name(other): max(value, _LOWEST_LOGPROB) for other, value in shown})
            columns["text_offset"].append(self._offset)
            self._offset += len(piece.text)
        return columns


def _text(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)
