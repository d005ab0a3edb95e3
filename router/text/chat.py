"""Lays a chat out as chat templates expect it."""

import json
from typing import Any

import pydantic_core

from router.query import Chat, ConversationMessage, FunctionCall, Tool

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
