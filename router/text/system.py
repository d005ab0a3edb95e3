"""Many templates take one system message, at the start, and refuse or drop any other."""

from collections.abc import Callable
from dataclasses import replace

from router.errors import RequestError
from router.query import Chat, ConversationMessage, Tool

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
