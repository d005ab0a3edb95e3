"""The pydantic model of each route's body, and its conversion to a `Query`."""

import json
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema, field_validator

from router.api.openai.chat import ChatFields
from router.api.openai.structured_output import StructuredOutputFields
from router.api.openai.unsupported import (
    UNSUPPORTED_BODY_FIELDS,
    UNSUPPORTED_DETOKENIZE_FIELDS,
    UNSUPPORTED_STREAM_OPTIONS,
)
from router.api.validation import ApiModel, resolve_synonyms
from router.errors import invalid
from router.query import OVERRIDABLE_SAMPLING_FIELDS, Prompt, Query, StopConditions
from wire.messages import MAX_TOP_LOGPROBS

COMPLETION_MAX_TOKENS = 16
"""OpenAI's default for /v1/completions. A chat has no limit but the context."""

MAX_CHOICES = 1024
"""The most choices in one reply, which is the number of prompts times `n`."""

_SMALLEST_TOP_P = 1e-9

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TokenList = Annotated[list[int], Field(fail_fast=True)]
ReplyId = Annotated[str, Field(min_length=1, max_length=256)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]

_TEXT = {"type": "string"}
_IDS = {"type": "array", "items": {"type": "integer"}}
_PROMPTS = {"anyOf": [_TEXT, _IDS, {"type": "array", "items": {"anyOf": [_TEXT, _IDS]}}]}


class ModelField(ApiModel):
    """The base of every body: the optional name of the model."""

    unsupported = UNSUPPORTED_BODY_FIELDS

    model: str | None = None


class StreamOptions(ApiModel):
    unsupported = UNSUPPORTED_STREAM_OPTIONS

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ModelField, StructuredOutputFields):
    """The fields that chats and completions share."""

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    user: str | None = None  # accepted and unused, since it asks nothing of a server
    n: int = Field(default=1, ge=1, le=128)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.001, le=1000)
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], Bias] = Field(default={})
    seed: Seed | None = None
    stop: list[StopString] = Field(default=[], max_length=64, fail_fast=True)
    stop_token_ids: TokenList = Field(default=[], max_length=1024)
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    cache_salt: str | None = Field(default=None, min_length=1)
    return_tokens_as_token_ids: bool = False
    request_id: ReplyId | None = None

    # SGLang's names
    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenCount | None = None
    sampling_seed: Seed | None = None
    no_stop_trim: bool | None = None
    extra_key: str | None = None
    rid: ReplyId | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[StopString])
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_logit_bias(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > 10_000:
            raise ValueError("Input should have at most 10,000 tokens")
        return biases

    def to_query(self) -> Query:
        raise NotImplementedError

    def _build_query(
        self, prompts: list[Prompt], top_logprobs: int | None, *, echo: bool, default_max_tokens: int | None
    ) -> Query:
        max_tokens = self._max_tokens(may_be_zero=echo)
        include_stops = self._with_synonym("include_stop_str_in_output", "no_stop_trim") or False
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid(
                "prompt", f"{len(prompts):,} prompts with `n` = {self.n} make more than {MAX_CHOICES:,} choices"
            )

        overrides = {name: value for name in OVERRIDABLE_SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        for name, lowest in (("top_k", 0), ("top_p", _SMALLEST_TOP_P)):
            if name in overrides:
                overrides[name] = max(lowest, overrides[name])
        return Query(
            prompts=tuple(prompts),
            n=self.n,
            sampling_overrides=overrides,
            max_tokens=max_tokens,
            api_default_max_tokens=default_max_tokens,
            min_tokens=self._with_synonym("min_tokens", "min_new_tokens") or 0,
            seed=self._with_synonym("seed", "sampling_seed"),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            top_logprobs=top_logprobs,
            ignore_eos=self.ignore_eos,
            stops=StopConditions(tuple(self.stop), tuple(self.stop_token_ids), include_stops),
            structured_output=self.to_structured_output(),
            echo=echo,
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self._cache_salt(),
        )

    def _with_synonym(self, name: str, synonym: str) -> Any:
        return resolve_synonyms({name: getattr(self, name), synonym: getattr(self, synonym)})

    def _max_tokens(self, *, may_be_zero: bool) -> int | None:
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit: int | None = self._with_synonym(name, "max_new_tokens")
        if limit == 0 and not may_be_zero:
            name = "max_new_tokens" if getattr(self, name) is None else name
            raise invalid(name, f"`{name}` is 0, but it should be at least 1")
        return limit

    def _cache_salt(self) -> str | None:
        """Combines `cache_salt` with SGLang's `extra_key`. Requests share cached prefixes only if both fields agree."""
        if self.cache_salt is None and not self.extra_key:
            return None
        return json.dumps([self.cache_salt, self.extra_key or None])


class ChatBody(GenerationBody, ChatFields):
    """The body of /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: TopCount = 0

    def to_query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true")
        return self._build_query(
            [self.to_chat()], self.top_logprobs if self.logprobs else None, echo=False, default_max_tokens=None
        )


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    prompt: Annotated[Any, WithJsonSchema(_PROMPTS)]
    logprobs: TopCount | None = None
    echo: bool = False

    def to_query(self) -> Query:
        is_list = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if is_list else [self.prompt]
        for prompt in prompts:
            if not isinstance(prompt, str | list) or (isinstance(prompt, list) and set(map(type, prompt)) - {int}):
                raise invalid("prompt", "`prompt` should be a string, a list of token ids, or a list of those")
        return self._build_query(prompts, self.logprobs, echo=self.echo, default_max_tokens=COMPLETION_MAX_TOKENS)


class TokenizeBody(ModelField):
    """The fields that both forms of /tokenize share."""

    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_prompt(self) -> Prompt:
        raise NotImplementedError


class TokenizeTextBody(TokenizeBody):
    """The body of /tokenize, for a text."""

    prompt: str

    def to_prompt(self) -> Prompt:
        return self.prompt


class TokenizeChatBody(TokenizeBody, ChatFields):
    """The body of /tokenize, for a chat."""

    def to_prompt(self) -> Prompt:
        return self.to_chat()


class DetokenizeBody(ModelField):
    """The body of /detokenize."""

    unsupported = UNSUPPORTED_DETOKENIZE_FIELDS

    tokens: TokenList = Field(max_length=2**20)
