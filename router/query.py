"""What a client asks for, in terms that belong to no particular API. Each API converts its bodies into a `Query`."""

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
"""The fields of `SamplingParams` whose defaults come from the flags or the checkpoint."""


@dataclass(frozen=True)
class Tool:
    """A function that the client offers to the model. `parameters` is a JSON schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class FunctionCall:
    """A tool call that the model made earlier in the conversation. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ConversationMessage:
    """One message of a chat, with its content as plain text."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[FunctionCall, ...] = ()
    tool_call_id: str | None = None  # of the call that a tool answers


@dataclass(frozen=True)
class Chat:
    """A conversation, with the options that affect how it is rendered and how its reply is parsed."""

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
    """The structured output that the client asks for, such as a JSON schema or a regular expression."""

    kind: Literal["json", "regex", "choice", "ebnf", "structural_tag"]
    value: Any
    param: str  # the field that asked for it


@dataclass(frozen=True)
class StopConditions:
    """The strings and token ids that end a reply, besides the model's own end tokens."""

    strings: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    include_in_output: bool = False


Prompt = Chat | str | list[int]


@dataclass(frozen=True)
class Query:
    """One call to a generation route. It becomes `len(prompts) * n` requests in the cluster."""

    prompts: tuple[Prompt, ...]
    n: int = 1  # the number of choices for each prompt
    sampling_overrides: dict[str, float] = field(default_factory=dict)
    """Those of OVERRIDABLE_SAMPLING_FIELDS that the client has set."""

    max_tokens: int | None = None
    api_default_max_tokens: int | None = None  # applies if neither the client nor the operator has set a limit
    min_tokens: int = 0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None asks for no logprobs at all.
    ignore_eos: bool = False
    stops: StopConditions = StopConditions()
    structured_output: OutputConstraint | None = None
    echo: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    client: bytes = b""
    """A digest of the client's API key, or empty if the router requires none."""
