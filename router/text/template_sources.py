"""Finds a model's chat templates: in --chat-template, or else in the checkpoint, or else among pd's own."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pd.checkpoint.files import TEMPLATE_FILES, TOKENIZER_CONFIG, ModelFiles
from pd.errors import StartupError
from pd.files import read_json, read_text

_PROCESSOR_TEMPLATE = "chat_template.json"
_PROMPTS = Path(__file__).parent / "prompts"
"""Templates for the families whose checkpoints have none, by model type."""


@dataclass(frozen=True)
class TemplateSource:
    text: str
    origin: str  # where it was found, for errors


Sources = dict[str, TemplateSource]
"""Templates by name. A chat with tools takes `tool_use` if there is one, and every other chat takes `default`."""


def find_templates(setting: str | None, files: ModelFiles, model_type: str) -> Sources:
    if setting is not None:
        return _given_templates(setting)
    stored = {name: source for name, source in _stored_templates(files).items() if source.text}
    own = _PROMPTS / f"{model_type}.jinja"
    if stored or not own.exists():
        return stored
    return {"default": _read_source(own)}


def _stored_templates(files: ModelFiles) -> Sources:
    """Returns the checkpoint's templates.

    As in transformers, any template file replaces all those in tokenizer_config.json.

    chat_template.json comes last, because only transformers' processors read it, and its tokenizers do not.
    """
    sources = {name: _read_source(path) for file, name in TEMPLATE_FILES.items() if (path := files.optional(file))}
    sources = sources or _templates_in(files.optional_json(TOKENIZER_CONFIG), TOKENIZER_CONFIG)
    return sources or _templates_in(files.optional_json(_PROCESSOR_TEMPLATE), _PROCESSOR_TEMPLATE)


def _given_templates(setting: str) -> Sources:
    """Returns the templates of --chat-template, which is a path or the text itself, as Jinja or as JSON."""
    path = Path(os.path.expanduser(setting))  # noqa: PTH111 (pathlib's forms raise on odd names)
    if setting and os.path.exists(path):  # noqa: PTH110
        origin = f"--chat-template {path}"
        text = read_text(path)
        fields = read_json(path) if path.suffix.lower() == ".json" else _as_json_object(text)
    elif "{{" in setting or "{%" in setting:
        origin = "--chat-template"
        text = setting
        fields = _as_json_object(text)
    else:
        raise StartupError(f"--chat-template {setting!r:.200} is neither a file nor a Jinja template; check the path")

    sources = {"default": TemplateSource(text, origin)} if fields is None else _templates_in(fields, origin)
    if not sources:
        raise StartupError(f"{origin} is JSON, and has no template under the key chat_template")
    for source in sources.values():
        if not source.text.strip():
            raise StartupError(f"{origin} is empty; leave the flag out to use the checkpoint's template")
        if "messages" not in source.text or not ("{{" in source.text or "{%" in source.text):
            raise StartupError(f"{origin} is not a chat template: it has no Jinja that uses `messages`")
    return sources


def _templates_in(fields: dict[str, Any], origin: str) -> Sources:
    """Reads the key `chat_template`: one template, a list of names and templates, or an object of them by name."""
    value = fields.get("chat_template")
    if value is None:
        return {}

    named = value if isinstance(value, dict) else {"default": value}
    if isinstance(value, list) and all(isinstance(entry, dict) and "name" in entry for entry in value):
        named = {str(entry["name"]): entry.get("template") for entry in value}
    if not all(isinstance(text, str) for text in named.values()):
        raise StartupError(f"{origin}: chat_template should be a string, or a list of objects with name and template")
    return {name: TemplateSource(text, origin) for name, text in named.items() if name in TEMPLATE_FILES.values()}


def _read_source(path: Path) -> TemplateSource:
    return TemplateSource(read_text(path), str(path))


def _as_json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
