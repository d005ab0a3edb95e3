"""Reads request bodies. A field is honoured, refused by name, or reported as unknown: never dropped in silence."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from router.errors import invalid, unavailable
from router.generation import Chat, Query
from router.openai.unbuilt import is_known
from wire.messages import MAX_TOP_LOGPROBS

COMPLETION_MAX_TOKENS = 16
"""OpenAI's default for /v1/completions. A chat has no limit but the context."""

_SMALLEST_TOP_P = 1e-9

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=1)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value

    def unknown(self, path: str = "") -> Iterator[str]:
        """The paths of the fields that pd does not know. Raises for one that it knows and cannot honour."""
        for name, value in (self.model_extra or {}).items():
            if not is_known(name, value, path + name):
                yield path + name
        for name in type(self).model_fields:
            value = getattr(self, name)
            if isinstance(value, Fields):
                yield from value.unknown(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Fields):
                for index, item in enumerate(value):
                    yield from item.unknown(f"{path}{name}[{index}].")


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    ignore_eos: bool = False
    return_tokens_as_token_ids: bool = False

    def _query(self, prompt: Chat | str | list[int], top_logprobs: int, max_tokens: int | None) -> Query:
        return Query(
            prompt=prompt,
            max_tokens=self.max_completion_tokens or self.max_tokens or max_tokens,
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=max(_SMALLEST_TOP_P, self.top_p),
            seed=self.seed,
            top_logprobs=top_logprobs,
            ignore_eos=self.ignore_eos,
        )


class Part(Fields):
    type: Literal["text", "image_url", "input_audio", "file", "audio_url", "video_url"]
    text: str | None = None


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], Field(max_length=1000, fail_fast=True)] | None = None
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _text_is_one_part(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self, path: str) -> dict[str, str]:
        if self.role in ("tool", "function"):
            raise unavailable(f"{path}.role", "tools")
        if self.content is None and self.role != "assistant":
            raise invalid(f"{path}.content", f"`{path}.content` is required")

        texts = []
        for index, part in enumerate(self.content or []):
            where = f"{path}.content[{index}]"
            if part.type != "text":
                raise unavailable(f"{where}.{part.type}", "multimodal")
            if part.text is None:
                raise invalid(f"{where}.text", f"`{where}.text` is required")
            texts.append(part.text)

        message = {"role": "system" if self.role == "developer" else self.role, "content": "\n".join(texts)}
        return message if self.name is None else message | {"name": self.name}


class ChatBody(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true")
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return self._query(Chat(messages), self.top_logprobs, None)


class CompletionBody(Body):
    prompt: Any
    logprobs: TopCount | None = None

    def query(self) -> Query:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
            if len(prompt) > 1:
                raise unavailable("prompt", "prompt_lists")
            prompt = prompt[0]
        if not isinstance(prompt, str | list) or (
            isinstance(prompt, list) and any(type(id) is not int for id in prompt)
        ):
            raise invalid("prompt", "`prompt` should be a string or a list of token ids")
        return self._query(prompt, self.logprobs or 0, COMPLETION_MAX_TOKENS)


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], raw: bytes) -> Kind:
    try:
        fields = pydantic_core.from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise invalid(None, "the body should be a JSON object")

    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        if first["type"] == "missing":
            raise invalid(path, f"`{path}` is required") from error
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        cause = cause.removeprefix("Value error, ").replace("Input", "it")
        raise invalid(path, f"`{path}` is {json.dumps(first['input']):.60}, but {cause}") from error
