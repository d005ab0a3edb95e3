"""Builds the tokenizer that transformers' AutoTokenizer builds from a checkpoint's files.

tokenizer.json is not all of it. A tokenizer class takes only the vocabulary, the merges and the post-processor from
that file, and brings its own normalizer, pre-tokenizer, decoder and default special tokens. Other files add tokens.
As in transformers, `add_bos_token` and `add_eos_token` have no effect: the post-processor decides.
"""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from pd.checkpoint.files import TOKENIZER, TOKENIZER_CONFIG, ModelFiles
from pd.checkpoint.special_tokens import in_standard_order, read_special_tokens
from pd.errors import StartupError
from pd.files import read_text

Options = dict[str, Any]
"""The contents of tokenizer_config.json."""


@dataclass(frozen=True)
class LoadedTokenizer:
    """A model's complete tokenizer, with the special tokens that chat templates refer to."""

    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    """Each named token's text, such as that of `eos_token`."""


@dataclass(frozen=True)
class _TokenizerClass:
    """What one of transformers' tokenizer classes puts in place of the settings in tokenizer.json."""

    set_pipeline: Callable[[Tokenizer, Options], None]
    is_byte_level: bool
    default_tokens: dict[str, str | None]
    resets_special_tokens: bool = False
    """True if its special tokens lose their stored flags, such as `lstrip`."""


def _set_llama_pipeline(tokenizer: Tokenizer, options: Options) -> None:
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if options.get("add_prefix_space") is not False:
        scheme = "always" if options.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


def _set_gpt2_pipeline(tokenizer: Tokenizer, options: Options) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _set_qwen_pipeline(letters: str, tokenizer: Tokenizer, options: Options) -> None:
    """Sets Qwen's normalizer, pre-tokenizer and decoder. `letters` has the Unicode classes that make up a word."""
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


_END = "<|endoftext|>"
_LLAMA_TOKENS: dict[str, str | None] = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GPT2_TOKENS = {"unk_token": _END, "bos_token": _END, "eos_token": _END, "pad_token": None}
_QWEN_TOKENS = {"unk_token": _END, "bos_token": None, "eos_token": _END, "pad_token": _END}

_CLASSES: dict[str, _TokenizerClass | None] = {
    "LlamaTokenizer": _TokenizerClass(_set_llama_pipeline, False, _LLAMA_TOKENS),
    "GPT2Tokenizer": _TokenizerClass(_set_gpt2_pipeline, True, _GPT2_TOKENS),
    "Qwen2Tokenizer": _TokenizerClass(partial(_set_qwen_pipeline, r"\p{L}"), True, _QWEN_TOKENS, True),
    "Qwen3_5Tokenizer": _TokenizerClass(partial(_set_qwen_pipeline, r"\p{L}\p{M}"), True, _QWEN_TOKENS),
    # These take tokenizer.json as it is.
    "TokenizersBackend": None,
    "PreTrainedTokenizer": None,
    "PythonBackend": None,
    "BloomTokenizer": None,
}

_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3_5_moe": "Qwen3_5Tokenizer",
    "qwen3_5_moe_text": "Qwen3_5Tokenizer",
}
"""Maps a model type to the class that transformers uses for it, whatever class the checkpoint declares."""

_DEFAULT_CLASSES = _FORCED_CLASSES | {
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
}


def load_tokenizer(files: ModelFiles) -> LoadedTokenizer:
    """Builds the model's tokenizer from tokenizer.json and the optional files beside it."""
    path = files.tokenizer()
    source = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path} is not a tokenizer: {error}") from error

    options = files.optional_json(TOKENIZER_CONFIG)
    is_bpe = isinstance(tokenizer.model, models.BPE)
    _reject_unsupported(options, is_bpe=is_bpe)
    tokens = read_special_tokens(files, tokenizer.get_added_tokens_decoder())
    defaults = {"pad_token": tokenizer.padding["pad_token"]} if tokenizer.padding else {}

    # A class that is meant for another kind of vocabulary would garble text, so tokenizer.json is then used unchanged.
    tokenizer_class = _choose_class(files.config(), options)
    resets_special_tokens = False
    if tokenizer_class is not None and is_bpe and tokenizer_class.is_byte_level == ('"ByteLevel"' in source):
        tokenizer = _rebuild(tokenizer, tokenizer_class, options)
        defaults |= tokenizer_class.default_tokens
        resets_special_tokens = tokenizer_class.resets_special_tokens

    default_tokens = {name: AddedToken(text, special=True) for name, text in defaults.items() if text is not None}
    named = in_standard_order(default_tokens | tokens.named)
    special = [*named.values(), *tokens.extra]
    _add_listed_tokens(tokenizer, tokens.added, {token.content for token in named.values()})
    _add_missing_tokens(tokenizer, special)
    if resets_special_tokens:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special])

    tokenizer.encode_special_tokens = bool(options.get("split_special_tokens"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return LoadedTokenizer(tokenizer, {name: token.content for name, token in named.items()})


def export_tokenizer(files: ModelFiles, cache: Path) -> Path | None:
    """Writes the whole tokenizer as one tokenizer.json, for libraries that read no other file.

    Returns None if the model has no tokenizer. The file is named by its content, and is written anew by every call.
    """
    if files.find(TOKENIZER) is None:
        return None
    data = load_tokenizer(files).tokenizer.to_str().encode()
    path = cache / "tokenizers" / f"{hashlib.sha256(data).hexdigest()[:32]}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            written = Path(scratch, path.name)
            written.write_bytes(data)
            written.replace(path)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}; set --cache-dir to another directory") from error
    return path


def _reject_unsupported(options: Options, *, is_bpe: bool) -> None:
    names = ["sanitize_control_tokens", "fast_tokenizer_files"]
    if not is_bpe or options.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"):
        names.append("clean_up_tokenization_spaces")
    for name in names:
        if options.get(name):
            raise StartupError(
                f"{TOKENIZER_CONFIG}: {name} = {options[name]!r:.80} is not supported; "
                "remove it to serve the model without it"
            )


def _choose_class(config: dict[str, Any], options: Options) -> _TokenizerClass | None:
    """Returns the tokenizer class that transformers would choose, or None if that takes tokenizer.json as it is."""
    model_type = str(config.get("model_type"))
    declared = options.get("tokenizer_class") or config.get("tokenizer_class")
    if not declared or (model_type in _FORCED_CLASSES and not options.get("auto_map")):
        declared = _DEFAULT_CLASSES.get(model_type, "TokenizersBackend")

    name = str(declared).removesuffix("Fast")
    if name not in _CLASSES:
        raise StartupError(
            f"tokenizer_class = {declared!r:.80} is not supported; to use {TOKENIZER} as it is, "
            f'set tokenizer_class to "PreTrainedTokenizerFast" in {TOKENIZER_CONFIG}'
        )
    return _CLASSES[name]


def _rebuild(stored: Tokenizer, tokenizer_class: _TokenizerClass, options: Options) -> Tokenizer:
    """Returns a tokenizer with the stored vocabulary, merges and post-processor, and all else from the class."""
    model: Any = stored.model
    model.byte_fallback = not tokenizer_class.is_byte_level
    model.fuse_unk = not tokenizer_class.is_byte_level
    model.ignore_merges = False
    model.unk_token = None
    model.dropout = None
    model.continuing_subword_prefix = None
    model.end_of_word_suffix = None

    tokenizer = Tokenizer(model)
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    tokenizer_class.set_pipeline(tokenizer, options)
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, listed: dict[int, AddedToken], named: set[str]) -> None:
    """Adds tokens in the order of their ids. One that exists with other flags keeps its id and gets the new flags.

    Those that it adds become special if they are in `named`, as the EOS token is.
    """
    present = set(map(repr, tokenizer.get_added_tokens_decoder().values()))
    tokens = [listed[token_id] for token_id in sorted(listed) if repr(listed[token_id]) not in present]
    for token in tokens:
        if token.content in named:
            token.special = True
    tokenizer.add_tokens(tokens)


def _add_missing_tokens(tokenizer: Tokenizer, special: list[AddedToken]) -> None:
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in special if token.content not in present])
