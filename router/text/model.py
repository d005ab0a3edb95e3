"""All that the router knows of the model: its text and its limits, but no weights."""

from typing import Any

from tokenizers import Tokenizer

from pd.checkpoint.files import ModelFiles
from pd.errors import StartupError
from pd.models.families import parse_config
from pd.textfiles import read_text
from router.errors import RequestError, invalid
from router.text.template import ChatTemplate
from router.text.vocabulary import Vocabulary


class TextModel:
    def __init__(self, files: ModelFiles) -> None:
        self.name = files.model
        self.config = parse_config(files.config())
        self.context = self.config.max_position_embeddings

        path = files.tokenizer()
        source = read_text(path)
        try:
            self._tokenizer: Tokenizer = Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise StartupError(f"{path} is not a tokenizer: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary = Vocabulary(self._tokenizer)

        options = files.optional_json("tokenizer_config.json")
        special = {name: text for name, value in options.items() if name.endswith("_token") and (text := _text(value))}
        template = _template_source(files, options)
        self._template = ChatTemplate(template, special) if template else None

        ends = [self._tokenizer.token_to_id(special["eos_token"])] if "eos_token" in special else []
        for fields in (files.config(), files.optional_json("generation_config.json")):
            named = fields.get("eos_token_id")
            ends += named if isinstance(named, list) else [named]
        self.stop_tokens = tuple(sorted({token for token in ends if isinstance(token, int) and token >= 0}))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if self._template is None:
            raise invalid("messages", f"the model {self.name} has no chat template; use /v1/completions")
        return self.encode(self._template.render(messages), add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self.context * self.vocabulary.longest_token:
            message = f"This model's maximum context length is {self.context} tokens. "
            raise RequestError(400, f"{message}The prompt has {len(text)} characters.", code="context_length_exceeded")

        # Only the batch form releases the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _text(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _template_source(files: ModelFiles, options: dict[str, Any]) -> str | None:
    if (path := files.folder / "chat_template.jinja").exists():
        return read_text(path)
    source = options.get("chat_template")
    if isinstance(source, list):
        named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        source = named.get("default")
    return source if isinstance(source, str) else None
