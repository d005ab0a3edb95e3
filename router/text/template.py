"""A checkpoint's chat template, rendered in a sandbox with what transformers gives such templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pd.errors import StartupError
from router.errors import invalid
from router.query import Chat
from router.text.chat import template_variables
from router.text.sources import TemplateSource
from router.text.system import merge_system, needs_merging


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
