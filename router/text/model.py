"""All that the router knows of the model: its tokenizer, chat templates, stop tokens and limits.

It loads no weights.
"""

from pydantic import TypeAdapter, ValidationError

from pd.checkpoint.files import GENERATION_CONFIG, ModelFiles
from pd.checkpoint.tokenizer import load_tokenizer
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from router.errors import RequestError, invalid
from router.query import Chat
from router.text.chat_template import ChatTemplate
from router.text.parsers.reply import END_THINK, THINK, TOOL_FORMATS, ToolFormat
from router.text.template_sources import find_templates
from router.text.vocabulary import Vocabulary

_TOKEN_IDS = TypeAdapter(list[int | None])


class ModelTokenizer:
    """A checkpoint's tokenizer, with the settings that decide how chats are rendered and replies are parsed."""

    def __init__(self, files: ModelFiles, settings: RoutingSettings) -> None:
        self.names = settings.served_model_name or (files.model,)
        self.config = parse_config(files.config())
        self.max_model_len = settings.max_model_len or self.config.context
        if self.max_model_len > self.config.context:
            limit = self.config.context
            raise StartupError(f"--max-model-len is {self.max_model_len:,}, and the model takes {limit:,} tokens")

        loaded = load_tokenizer(files)
        special = loaded.special_tokens
        self.tokenizer = loaded.tokenizer
        self.vocabulary = Vocabulary(self.tokenizer)

        sources = find_templates(settings.chat_template, files, self.config.model_type)
        templates = {name: ChatTemplate(source, special) for name, source in sources.items()}
        self._default_template = templates.get("default")
        self._tool_template = templates.get("tool_use", self._default_template)
        self.tool_format = _choose_tool_format(settings.tool_call_parser, self._tool_template)
        has_think_tags = any(tag in source.text for source in sources.values() for tag in (THINK, END_THINK))
        chosen = settings.reasoning_parser
        self.supports_reasoning = has_think_tags if chosen == "auto" else chosen != "none"

        eos_tokens = [self.token_for(special["eos_token"])] if "eos_token" in special else []
        eos_tokens += _configured_eos_tokens(files)
        valid = {token for token in eos_tokens if token is not None and 0 <= token < self.config.vocab_size}
        self.stop_tokens = tuple(sorted(valid))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def can_chat(self) -> bool:
        return self._tool_template is not None

    def token_for(self, text: str) -> int | None:
        """Returns the id of the single token that has this text, if there is one."""
        token: int | None = self.tokenizer.token_to_id(text)
        return token

    def render(self, chat: Chat) -> str:
        """Applies the chat template, and returns the prompt's text."""
        template = self._tool_template if chat.tools else self._default_template
        if template is None:
            lacking = "no chat template for a chat without tools" if self.can_chat else "no chat template"
            advice = "use /v1/completions, or give it one with --chat-template"
            raise invalid("messages", f"the model {self.name} has {lacking}; {advice}")
        return template.render(chat)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes a text.

        It first refuses a text that would exceed the context even if each token were the vocabulary's longest.
        """
        if len(text) > self.max_model_len * self.vocabulary.longest_token:
            message = f"This model's maximum context length is {self.max_model_len} tokens. "
            raise RequestError(400, f"{message}The prompt has {len(text)} characters.", code="context_length_exceeded")

        # Only the batch forms release the GIL.
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def token_strings(self, tokens: list[int]) -> list[str]:
        return [self.tokenizer.id_to_token(token) or "" for token in tokens]


def _choose_tool_format(setting: str, template: ChatTemplate | None) -> ToolFormat | None:
    """Returns the format that --tool-call-parser names, or else the one that the template shows.

    A template that ignores tools gets them written into its messages in Hermes' format, so replies use that too.
    """
    if template is None:
        return None
    if setting != "auto":
        return TOOL_FORMATS.get(setting)
    if not template.knows_tools:
        return TOOL_FORMATS["hermes"]
    return next(
        (
            tool_format
            for tool_format in TOOL_FORMATS.values()
            if all(marker in template.text for marker in tool_format.template_markers)
        ),
        None,
    )


def _configured_eos_tokens(files: ModelFiles) -> list[int | None]:
    """Returns every `eos_token_id` in the checkpoint's configuration files."""
    config = files.config()
    places = {
        "config.json": config,
        "text_config in config.json": config.get("text_config"),
        GENERATION_CONFIG: files.optional_json(GENERATION_CONFIG),
    }
    eos_tokens: list[int | None] = []
    for place, fields in places.items():
        named = fields.get("eos_token_id") if isinstance(fields, dict) else None
        try:
            eos_tokens += _TOKEN_IDS.validate_python(named if isinstance(named, list) else [named])
        except ValidationError as error:
            raise StartupError(f"{place}: eos_token_id is {named!r:.80}; give a token id, or a list of ids") from error
    return eos_tokens
