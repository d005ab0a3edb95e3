"""All that the router knows of the model: its text and its limits, but no weights."""

import os
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pd.checkpoint.files import ModelFiles
from pd.config import RoutingSettings
from pd.errors import StartupError
from pd.models.families import parse_config
from pd.textfiles import read_text
from router.errors import RequestError, invalid
from router.parsers.reply import END_THINK, FORMATS, THINK, Format
from router.query import Chat
from router.text.chat import template_variables
from router.text.system import merge_system, needs_merging
from router.text.template import ChatTemplate
from router.text.vocabulary import Vocabulary

_PROMPTS = Path(__file__).parent / "prompts"
"""Templates for the families whose checkpoints have none, by model type."""


class TextModel:
    def __init__(self, files: ModelFiles, settings: RoutingSettings) -> None:
        self.names = settings.served_model_name or (files.model,)
        self.config = parse_config(files.config())
        self.context = settings.max_model_len or self.config.context
        if self.context > self.config.context:
            limit = self.config.context
            raise StartupError(f"--max-model-len is {self.context:,}, and the model takes {limit:,} tokens")

        self.tokenizer = _load_tokenizer(files.tokenizer())
        self.vocabulary = Vocabulary(self.tokenizer)
        options = files.optional_json("tokenizer_config.json")
        special = {name: text for name, value in options.items() if name.endswith("_token") and (text := _text(value))}

        source = _given_template(settings.chat_template) or _stored_template(files, options)
        source = source or _own_template(self.config.model_type)
        self._template = ChatTemplate(source, special) if source else None
        self._knows_tools = self._template is not None and "tools" in self._template.variables
        self._merges_system = needs_merging(self._render)
        self.tool_format = self._choose_format(settings.tool_call_parser, source) if source else None
        chosen = settings.reasoning_parser
        self.thinks = (THINK in source or END_THINK in source) if chosen == "auto" else chosen != "none"

        ends = [self.token_for(special["eos_token"])] if "eos_token" in special else []
        ends += _named_ends(files)
        valid = {token for token in ends if isinstance(token, int) and 0 <= token < self.config.vocab_size}
        self.stop_tokens = tuple(sorted(valid))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    def token_for(self, text: str) -> int | None:
        token: int | None = self.tokenizer.token_to_id(text)
        return token

    def render(self, chat: Chat) -> str:
        return self._render(merge_system(chat) if self._merges_system else chat)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self.context * self.vocabulary.longest_token:
            message = f"This model's maximum context length is {self.context} tokens. "
            raise RequestError(400, f"{message}The prompt has {len(text)} characters.", code="context_length_exceeded")

        # Only the batch forms release the GIL.
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def spell(self, tokens: list[int]) -> list[str]:
        return [self.tokenizer.id_to_token(token) or "" for token in tokens]

    def _render(self, chat: Chat) -> str:
        if self._template is None:
            advice = "use /v1/completions, or give it one with --chat-template"
            raise invalid("messages", f"the model {self.name} has no chat template; {advice}")
        return self._template.render(template_variables(chat, knows_tools=self._knows_tools))

    def _choose_format(self, setting: str, template: str) -> Format | None:
        if setting != "auto":
            return FORMATS.get(setting)
        if not self._knows_tools:
            return FORMATS["hermes"]
        return next((form for form in FORMATS.values() if all(sign in template for sign in form.signs)), None)


def _load_tokenizer(path: Path) -> Tokenizer:
    source = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _text(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_ends(files: ModelFiles) -> list[Any]:
    config = files.config()
    ends: list[Any] = []
    for fields in (config, config.get("text_config"), files.optional_json("generation_config.json")):
        named = fields.get("eos_token_id") if isinstance(fields, dict) else None
        ends += named if isinstance(named, list) else [named]
    return ends


def _given_template(setting: str | None) -> str | None:
    if setting is None or "{" in setting:
        return setting
    return read_text(Path(os.path.expanduser(setting)))  # noqa: PTH111 (it never raises)


def _stored_template(files: ModelFiles, options: dict[str, Any]) -> str:
    if (path := files.folder / "chat_template.jinja").exists():
        return read_text(path)
    source = options.get("chat_template")
    if isinstance(source, list):
        named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        source = named.get("default")
    return source if isinstance(source, str) else ""


def _own_template(model_type: str) -> str:
    path = _PROMPTS / f"{model_type}.jinja"
    return read_text(path) if path.exists() else ""
