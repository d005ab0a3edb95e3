"""The fields of a chat body: messages, tools, reasoning options and template variables."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from router.api.openai.unsupported import (
    UNSUPPORTED_MESSAGE_FIELDS,
    UNSUPPORTED_THINKING_FIELDS,
    UNSUPPORTED_TOOL_FIELDS,
)
from router.api.validation import ApiModel, resolve_synonyms
from router.errors import invalid, unavailable
from router.query import Chat, ConversationMessage, FunctionCall, Tool

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_THINKING_FIELDS = ("reasoning_effort", "enable_thinking", "thinking", "reasoning")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Part(ApiModel):
    """One part of a message's content. Only text and refusals are supported."""

    type: Literal["text", "refusal", "image_url", "input_audio", "file", "audio_url", "video_url"]
    text: str | None = None
    refusal: str | None = None

    def read(self, path: str) -> str:
        if self.type not in ("text", "refusal"):
            raise unavailable(f"{path}.{self.type}", "multimodal")
        text = self.text if self.type == "text" else self.refusal
        if text is None:
            raise invalid(f"{path}.{self.type}", f"`{path}.{self.type}` is required")
        return text


class CalledFunction(ApiModel):
    name: str
    arguments: str = ""


class ToolCall(ApiModel):
    """A tool call in an earlier assistant message."""

    id: str = ""
    index: int | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(ApiModel):
    """One message of the conversation."""

    unsupported = UNSUPPORTED_MESSAGE_FIELDS

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], Field(max_length=1000, fail_fast=True)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=1000, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _wrap_text_content(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def read(self, path: str) -> ConversationMessage:
        if self.role == "function":
            raise unavailable(f"{path}.role", "legacy_functions")
        if self.content is None and self.role != "assistant":
            raise invalid(f"{path}.content", f"`{path}.content` is required")

        texts = [part.read(f"{path}.content[{index}]") for index, part in enumerate(self.content or [])]
        return ConversationMessage(
            role="system" if self.role == "developer" else self.role,
            content="\n".join(texts) or self.refusal or "",
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content,
            tool_calls=tuple(
                FunctionCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
            ),
            tool_call_id=self.tool_call_id,
        )


class Function(ApiModel):
    """A function that the model may call."""

    unsupported = UNSUPPORTED_TOOL_FIELDS

    name: str = Field(pattern=r"^[^\s\"<>\\]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(ApiModel):
    unsupported = UNSUPPORTED_TOOL_FIELDS

    type: Literal["function"] = "function"
    function: Function


class FunctionName(ApiModel):
    name: str


class ToolChoice(ApiModel):
    """Whether the model may or must call a tool, and which."""

    type: Literal["none", "auto", "required", "function"] = "function"
    function: FunctionName | None = None


class Thinking(ApiModel):
    """SGLang's `thinking` object."""

    unsupported = UNSUPPORTED_THINKING_FIELDS

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    effort: Effort | None = None

    @property
    def is_enabled(self) -> bool:
        return self.effort != "none" if self.type is None else self.type != "disabled"


class Reasoning(ApiModel):
    """SGLang's `reasoning` object, which takes each of its two fields under two names."""

    unsupported = UNSUPPORTED_THINKING_FIELDS

    enabled: bool | None = None
    enable: bool | None = None
    effort: Effort | None = None
    reasoning_effort: Effort | None = None


class ChatFields(ApiModel):
    """The fields that describe a chat, which /v1/chat/completions and /tokenize share."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000, fail_fast=True)
    tools: list[ChatTool] = Field(default=[], max_length=512, fail_fast=True)
    tool_choice: ToolChoice = Field(default="auto", validate_default=True)
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    chat_template_kwargs: dict[str, Any] = Field(default={})
    add_generation_prompt: bool = True

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice
    )
    @classmethod
    def _wrap_tool_choice(cls, choice: Any) -> Any:
        if isinstance(choice, str) and choice not in ("none", "auto", "required"):
            raise ValueError("Input should be 'none', 'auto', 'required' or an object that names a function")
        return {"type": choice} if isinstance(choice, str) else choice

    def unknown_fields(self, path: str = "") -> Iterator[str]:
        """Also yields a tool's `strict` if `tool_choice` is "auto", which by itself puts no grammar on the calls."""
        yield from super().unknown_fields(path)
        for index, tool in enumerate(self.tools):
            if tool.function.strict and self.tool_choice.type == "auto":
                yield f"tools[{index}].function.strict"

    def to_chat(self) -> Chat:
        variables = self.chat_template_kwargs
        for name in variables.keys() & _RESERVED_VARIABLES:
            raise invalid(
                "chat_template_kwargs", f"`chat_template_kwargs` cannot set `{name}`; the request's field does"
            )

        tools = tuple(
            Tool(each.function.name, each.function.description, each.function.parameters) for each in self.tools
        )
        choice = self.tool_choice.type
        thinking, effort = self._thinking()
        if effort is not None:
            variables = {"reasoning_effort": effort} | variables
        return Chat(
            messages=tuple(message.read(f"messages[{index}]") for index, message in enumerate(self.messages)),
            tools=tools,
            callable_tools=self._callable_tools(tools),
            must_call=choice in ("required", "function"),
            max_calls=1 if choice == "function" or not self.parallel_tool_calls else None,
            thinking=thinking,
            thinking_param=next((name for name in _THINKING_FIELDS if name in self.model_fields_set), ""),
            add_generation_prompt=self.add_generation_prompt,
            template_variables=variables,
        )

    def _thinking(self) -> tuple[bool | None, Effort | None]:
        """Returns whether the model is asked to reason, and with what effort.

        An explicit switch overrides what an effort implies.
        """
        is_on = resolve_synonyms(
            {
                "enable_thinking": self.enable_thinking,
                "thinking": self.thinking.is_enabled if self.thinking else None,
                "reasoning.enabled": self.reasoning.enabled,
                "reasoning.enable": self.reasoning.enable,
            }
        )
        effort = resolve_synonyms(
            {
                "reasoning_effort": self.reasoning_effort,
                "thinking.effort": self.thinking.effort if self.thinking else None,
                "reasoning.effort": self.reasoning.effort,
                "reasoning.reasoning_effort": self.reasoning.reasoning_effort,
            }
        )
        if is_on is None and effort is not None:
            is_on = effort != "none"
        return is_on, effort

    def _callable_tools(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        """Returns the tools that `tool_choice` lets the reply call."""
        choice = self.tool_choice
        if choice.type == "function":
            name = choice.function.name if choice.function else None
            tools = tuple(tool for tool in tools if tool.name == name)
        if choice.type in ("required", "function") and not tools:
            raise invalid("tool_choice", "`tool_choice` asks for a function that is not in `tools`")
        return () if choice.type == "none" else tools
