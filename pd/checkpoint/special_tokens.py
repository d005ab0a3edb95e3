"""Reads a checkpoint's added and special tokens, which up to four files name, with transformers' precedence.

`added_tokens_decoder` in tokenizer_config.json is the newer form. Only where that key is missing do
special_tokens_map.json and added_tokens.json count.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError
from tokenizers import AddedToken

from pd.checkpoint.files import ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, ModelFiles
from pd.errors import StartupError

T = TypeVar("T")

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""These stand in the order in which transformers gives ids to those that the vocabulary lacks."""


class _StoredToken(BaseModel):
    """An added token as the JSON files spell it."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def build(self, **changes: bool) -> AddedToken:
        fields: dict[str, Any] = self.model_dump(exclude_none=True) | changes
        return AddedToken(**fields)


_TOKEN: TypeAdapter[_StoredToken] = TypeAdapter(_StoredToken)
_TOKENS_BY_ID = TypeAdapter(dict[NonNegativeInt, _StoredToken])
_IDS_BY_TEXT = TypeAdapter(dict[str, NonNegativeInt])
_LIST = TypeAdapter(list[Any])


@dataclass
class SpecialTokens:
    """The tokens that a checkpoint's files add to its vocabulary, or mark as special."""

    named: dict[str, AddedToken | None]
    """The tokens with a name, such as `bos_token`. None means that a file says that the model has no such token."""

    extra: list[AddedToken]
    """The special tokens without a name."""

    added: dict[int, AddedToken]
    """The added tokens by their stated ids, which decide only the order in which they are added."""


def read_special_tokens(files: ModelFiles, in_tokenizer_json: dict[int, AddedToken]) -> SpecialTokens:
    """Reads the tokens from the model's optional files. `in_tokenizer_json` has the added tokens of tokenizer.json."""
    config = files.optional_json(TOKENIZER_CONFIG)
    named = _named_tokens(config, TOKENIZER_CONFIG)
    extra = _token_list(config, "extra_special_tokens", TOKENIZER_CONFIG)
    extra = extra or _token_list(config, "additional_special_tokens", TOKENIZER_CONFIG)
    if "added_tokens_decoder" in config:
        stored = _validate(_TOKENS_BY_ID, config["added_tokens_decoder"], f"{TOKENIZER_CONFIG}: added_tokens_decoder")
        return SpecialTokens(named, extra, {token_id: token.build() for token_id, token in stored.items()})

    token_map = files.optional_json(SPECIAL_TOKENS_MAP)
    # special_tokens_map.json overrides the config, except for a non-standard name that the config gives as a string.
    custom_names = (name for name, token in named.items() if token is not None and name not in _STANDARD_NAMES)
    fixed_by_config = {name for name in custom_names if not isinstance(config.get(name), dict)}
    named |= _named_tokens({key: token_map[key] for key in token_map if key not in fixed_by_config}, SPECIAL_TOKENS_MAP)
    if isinstance(token_map.get("extra_special_tokens"), dict):
        extra = []  # The map's named tokens take the place of the config's list.
    extra += _token_list(token_map, "extra_special_tokens", SPECIAL_TOKENS_MAP)

    special = {token.content for token in (*map(named.get, _STANDARD_NAMES), *extra) if token is not None}
    ids = _validate(_IDS_BY_TEXT, files.optional_json(ADDED_TOKENS), ADDED_TOKENS)
    added = {ids[text]: AddedToken(text, special=text in special, normalized=text not in special) for text in ids}

    if not extra and "additional_special_tokens" not in config:
        extra = _token_list(token_map, "additional_special_tokens", SPECIAL_TOKENS_MAP)
    return SpecialTokens(named, extra, added | in_tokenizer_json)


def in_standard_order(named: dict[str, AddedToken | None]) -> dict[str, AddedToken]:
    """Returns the named tokens that exist: the standard ones first, and then the model's own."""
    ordered = dict.fromkeys(_STANDARD_NAMES) | named
    return {name: token for name, token in ordered.items() if token is not None}


def _named_tokens(fields: dict[str, Any], file: str) -> dict[str, AddedToken | None]:
    values = {
        name: value
        for name, value in fields.items()
        if name in _STANDARD_NAMES or (name.endswith("_token") and isinstance(value, str | dict | None))
    }
    if isinstance(fields.get("extra_special_tokens"), dict):
        values |= fields["extra_special_tokens"]
    return {name: None if value is None else _special_token(value, file, name) for name, value in values.items()}


def _token_list(fields: dict[str, Any], key: str, file: str) -> list[AddedToken]:
    values = fields.get(key)
    if values is None or isinstance(values, dict):  # A dict holds named tokens, which `_named_tokens` reads.
        return []
    return [_special_token(value, file, key) for value in _validate(_LIST, values, f"{file}: {key}")]


def _special_token(value: object, file: str, key: str) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    return _validate(_TOKEN, fields, f"{file}: {key}").build(special=True)


def _validate(adapter: TypeAdapter[T], value: object, location: str) -> T:
    """Validates a value, and raises a StartupError that names its file and key if it is malformed."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, (location, *first["loc"])))
        problem = "a token is a string, or an object with `content`" if first["type"] == "model_type" else first["msg"]
        raise StartupError(f"{name} is {first['input']!r:.80}: {problem}") from error
