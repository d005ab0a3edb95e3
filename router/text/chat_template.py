"""Renders a chat into a prompt with the checkpoint's Jinja template, in a sandbox and as transformers does.

Two kinds of template would lose part of a chat, so the chat is rewritten for them. If a template ignores tools, they
are written into the messages' text. If it takes only one system message, at the start, the system messages are merged.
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

_TOOL_INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)

Render = Callable[[Chat], str]

# The sample chats with which `needs_merging` tests a template.
_SYSTEM_A = ConversationMessage("system", "Speak of herons.")
_SYSTEM_B = ConversationMessage("system", "Speak of otters.")
_USER = ConversationMessage("user", "Well?")
_ASSISTANT = ConversationMessage("assistant", "Yes.")
_TOOL = Tool("count", "Counts.", {"type": "object", "properties": {}})
_PROBES = [
    Chat(messages, tools)
    for messages in (
        (_SYSTEM_A, _SYSTEM_B, _USER),
        (_SYSTEM_A, _USER, _ASSISTANT, _SYSTEM_B, _USER),
        (_USER, _ASSISTANT, _SYSTEM_A, _USER),
    )
    for tools in ((), (_TOOL,))
]


class ChatTemplate:
    """One compiled chat template."""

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


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training.

    Here it only limits the scope of variables.
    """

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson` filter, which would put HTML escapes into the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def template_variables(chat: Chat, *, knows_tools: bool) -> Json:
    """Returns the variables that a chat template expects. `knows_tools` says whether the template uses `tools`."""
    tools = [_tool(tool) for tool in chat.tools]
    messages = list(map(_message, chat.messages))
    if not knows_tools:
        messages = _inline_tools(messages, tools)
        tools = []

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


def _inline_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Writes tools, tool calls and their results into the messages' text, in Hermes' format."""
    for message in messages:
        calls = (f"<tool_call>{_dump(call['function'])}</tool_call>" for call in message.pop("tool_calls", ()))
        message["content"] += "".join(calls)
        if message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if not tools:
        return messages

    instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    messages[0]["content"] += f"\n\n{instructions}"
    return messages


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def needs_merging(render: Render) -> bool:
    """Returns True if the template loses system text that it would keep after `merge_system`.

    It renders sample chats to see.
    """
    return any(
        not _keeps_system_text(chat, render) and _keeps_system_text(merge_system(chat), render) for chat in _PROBES
    )


def merge_system(chat: Chat) -> Chat:
    """Returns the chat with all its system messages joined into one, at the start."""
    system = [message for message in chat.messages if message.role == "system"]
    if not system:
        return chat

    merged = replace(system[0], content="\n\n".join(message.content for message in system if message.content))
    return replace(chat, messages=(merged, *(message for message in chat.messages if message.role != "system")))


def _keeps_system_text(chat: Chat, render: Render) -> bool:
    try:
        prompt = render(chat)
    except RequestError:
        return False
    texts = (message.content for message in chat.messages if message.role == "system")
    return all(part in prompt for text in texts for part in text.split("\n\n"))
