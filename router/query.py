"""What a client asks for, in no API's own terms."""

from dataclasses import dataclass, field
from typing import Any, Literal

OVERRIDABLE_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class FunctionCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ConversationMessage:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[FunctionCall, ...] = ()
    tool_call_id: str | None = None  # of the call that a tool answers


@dataclass(frozen=True)
class Chat:
    messages: tuple[ConversationMessage, ...]
    tools: tuple[Tool, ...] = ()
    callable_tools: tuple[Tool, ...] = ()  # those that the reply may call
    must_call: bool = False
    max_calls: int | None = None
    thinking: bool | None = None
    thinking_param: str = field(default="enable_thinking", compare=False)  # the field that asked for it
    add_generation_prompt: bool = True
    template_variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputConstraint:
    """A form that the reply must have."""

    kind: Literal["json", "regex", "choice", "ebnf", "structural_tag"]
    value: Any
    param: str  # the field that asked for it


@dataclass(frozen=True)
class StopConditions:
    strings: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    include_in_output: bool = False


Prompt = Chat | str | list[int]


@dataclass(frozen=True)
class Query:
    prompts: tuple[Prompt, ...]
    n: int = 1  # for each prompt
    sampling_overrides: dict[str, float] = field(default_factory=dict)
    """The fields of `Sampling` that have defaults, where the client has set them."""

    max_tokens: int | None = None
    api_default_max_tokens: int | None = None  # the API's own default, which the operator's beats
    min_tokens: int = 0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None: no logprobs
    ignore_eos: bool = False
    stops: StopConditions = StopConditions()
    structured_output: OutputConstraint | None = None
    echo: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    client: bytes = b""
    """A digest of the client's API key, or empty if the router requires none."""
