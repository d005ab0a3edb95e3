"""Lays a chat out as chat templates expect it.

Many templates take one system message, at the start, and refuse or drop any other.

A checkpoint's chat template, rendered in a sandbox with what transformers gives such templates.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

import pydantic_core
from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pd.errors import StartupError
from router.errors import RequestError, invalid
from router.query import Chat, ConversationMessage, FunctionCall, Tool
from router.text.template_sources import TemplateSource

Json = dict[str, Any]

_TOOL_ADVICE = (
    "You may call these functions:\n{tools}\n\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def template_variables(chat: Chat, *, knows_tools: bool) -> Json:
    tools = [_tool(tool) for tool in chat.tools]
    messages = list(map(_message, chat.messages))
    if not knows_tools:
        messages, tools = _spell_out(messages, tools), []

    variables: Json = {} if chat.thinking is None else dict.fromkeys(("enable_thinking", "thinking"), chat.thinking)
    own = {"messages": messages, "tools": tools or None, "add_generation_prompt": chat.add_generation_prompt}
    return {"documents": None} | variables | chat.template_variables | own


def _tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_nulls(function)}


def _message(message: ConversationMessage) -> Json:
    return _without_nulls(
        {
            "role": message.role,
            "content": message.content,
            "name": message.name,
            "reasoning": message.reasoning,
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_calls": list(map(_call, message.tool_calls)) or None,
            "tool_call_id": message.tool_call_id,
        }
    )


def _call(call: FunctionCall) -> Json:
    try:
        arguments = pydantic_core.from_json(call.arguments or "{}")
    except ValueError:  # as when the call was cut off
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _spell_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that would drop tools, calls and results: they go into the text, in Hermes' format."""
    for message in messages:
        calls = (f"<tool_call>{_dump(call['function'])}</tool_call>" for call in message.pop("tool_calls", ()))
        message["content"] += "".join(calls)
        if message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if not tools:
        return messages

    advice = _TOOL_ADVICE.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": advice}, *messages]
    messages[0]["content"] += f"\n\n{advice}"
    return messages


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


Render = Callable[[Chat], str]

_ONE, _OTHER = ConversationMessage("system", "Speak of herons."), ConversationMessage("system", "Speak of otters.")
_ASKED, _ANSWERED = ConversationMessage("user", "Well?"), ConversationMessage("assistant", "Yes.")
_TOOL = Tool("count", "Counts.", {"type": "object", "properties": {}})
_PROBES = [
    Chat(messages, tools)
    for messages in (
        (_ONE, _OTHER, _ASKED),
        (_ONE, _ASKED, _ANSWERED, _OTHER, _ASKED),
        (_ASKED, _ANSWERED, _ONE, _ASKED),
    )
    for tools in ((), (_TOOL,))
]


def needs_merging(render: Render) -> bool:
    """Whether merging saves any system text that the template would lose."""
    return any(not _is_kept(chat, render) and _is_kept(merge_system(chat), render) for chat in _PROBES)


def merge_system(chat: Chat) -> Chat:
    system = [message for message in chat.messages if message.role == "system"]
    if not system:
        return chat

    merged = replace(system[0], content="\n\n".join(message.content for message in system if message.content))
    return replace(chat, messages=(merged, *(message for message in chat.messages if message.role != "system")))


def _is_kept(chat: Chat, render: Render) -> bool:
    try:
        prompt = render(chat)
    except RequestError:
        return False
    texts = (message.content for message in chat.messages if message.role == "system")
    return all(part in prompt for text in texts for part in text.split("\n\n"))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and only limits the scope of its variables."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class ChatTemplate:
    def __init__(self, source: TemplateSource, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source.text, globals=special_tokens | helpers)
            variables = meta.find_undeclared_variables(environment.parse(source.text))
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise StartupError(f"{source.origin}: the chat template does not parse: {error}") from error

        self.text = source.text
        self.knows_tools = "tools" in variables
        self._merges_system = needs_merging(self._render)

    def render(self, chat: Chat) -> str:
        return self._render(merge_system(chat) if self._merges_system else chat)

    def _render(self, chat: Chat) -> str:
        variables = template_variables(chat, knows_tools=self.knows_tools)
        try:
            return self._template.render(variables)
        except Exception as error:  # A template can raise anything over what a client gave it.
            raise invalid("messages", f"the model's chat template refused the messages: {error!s:.300}") from error


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not have."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
