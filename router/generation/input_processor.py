"""Turns a query into token ids and sampling parameters, or refuses it.

A sampling field that the client leaves unset takes the value of its --default-* flag, or else the checkpoint's.
"""

import hashlib
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pd.checkpoint.files import GENERATION_CONFIG, ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from pd.files import read_json
from router.errors import invalid, too_long, unavailable
from router.limits.memory import check_json_texts
from router.query import OVERRIDABLE_SAMPLING_FIELDS, Chat, Prompt, Query
from router.text.grammar import write_grammar
from router.text.model import ModelTokenizer
from router.text.parsers.reply import END_THINK, GRAMMAR_TOOL_FORMAT, THINK, ParserConfig
from router.text.tokenizing import tokenize
from wire.messages import Grammar, SamplingParams

_UNSUPPORTED_GENERATION_KEYS: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "exponential_decay_length_penalty": None,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "sequence_bias": [],
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
"""The keys of generation_config.json that pd does not implement, each with the value at which it does nothing."""

MAX_ECHOED = 2**18
"""The most tokens and alternatives that `echo` may return over all choices. They arrive at once, in one control message
and then in the reply."""

_NEUTRAL_SAMPLING = SamplingParams(seed=0, max_tokens=1)
_CAPABILITY_OF_FIELD = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "presence_penalty": "penalties",
    "frequency_penalty": "penalties",
    "repetition_penalty": "penalties",
    "logit_bias": "logit_bias",
    "min_tokens": "min_tokens",
}


@dataclass(frozen=True)
class SamplingDefaults:
    """The values for the sampling fields and for `max_tokens` that apply where the client sets none."""

    sampling: dict[str, float]
    max_tokens: int | None


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt of a query, with all that is needed to make its requests. `Request` explains the fields."""

    tokens: tuple[int, ...]
    sampling: SamplingParams
    open_ended: bool
    salt: bytes
    needs: dict[str, str]
    parser_config: ParserConfig
    num_dropped_tokens: int = 0  # how many of the client's tokens compression has removed

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length as the client sent it, before any compression."""
        return len(self.tokens) + self.num_dropped_tokens


class InputProcessor:
    """Validates and tokenizes queries. That can take seconds, so callers run it in a thread pool."""

    def __init__(self, model: ModelTokenizer, defaults: SamplingDefaults) -> None:
        self._model = model
        self._defaults = defaults
        self._token_ids = list(range(model.config.vocab_size))

    def process(self, query: Query) -> list[TokenizedPrompt]:
        """Returns one `TokenizedPrompt` for each of the query's prompts, or raises RequestError."""
        self.check_ids("logit_bias", list(query.logit_bias))
        self.check_ids("stop_token_ids", list(query.stops.tokens))

        # A chat is always the only prompt. The prompts of a list differ only in tokens, seed and `max_tokens`.
        first = self._process_first(query, query.prompts[0])
        tokenized = [first, *(self._process_like(first, query, prompt) for prompt in query.prompts[1:])]

        echoed = sum(len(each.tokens) for each in tokenized) * query.n * (1 + (query.top_logprobs or 0))
        if query.echo and echoed > MAX_ECHOED:
            raise invalid("echo", f"`echo` would give {echoed:,} tokens and alternatives; the limit is {MAX_ECHOED:,}")
        return tokenized

    def encode(self, prompt: Prompt, add_special_tokens: bool | None) -> tuple[list[int], str]:
        """Returns a prompt's token ids, and its text if it has any.

        By default only plain text gets special tokens added, since a chat template writes its own.
        """
        if isinstance(prompt, list):
            self.check_ids("prompt", prompt)
            return prompt, ""
        if isinstance(prompt, Chat):  # Rendering parses the arguments of its tool calls.
            arguments = (call.arguments for message in prompt.messages for call in message.tool_calls)
            check_json_texts(arguments, "messages")
        text = self._model.render(prompt) if isinstance(prompt, Chat) else prompt
        special = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        return tokenize(self._model, text, special), text

    def check_ids(self, param: str, tokens: list[int]) -> None:
        """Raises a 400 that names `param` if a token id is outside the vocabulary."""
        if not tokens:
            return
        size = self._model.config.vocab_size
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < size:
                raise invalid(param, f"token id {token} in `{param}` is out of range; ids run from 0 to {size - 1}")

    def _tokenize(self, query: Query, prompt: Prompt) -> tuple[tuple[int, ...], str]:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        tokens, text = self.encode(prompt, query.add_special_tokens)
        if not tokens:
            raise invalid(param, "the prompt is empty")
        if len(tokens) >= self._model.max_model_len:
            raise too_long(self._model.max_model_len, len(tokens), query.max_tokens)
        self.check_ids(param, tokens)

        # With one int object for each id, a token that waits in the queue takes 8 bytes and not 40.
        tokens[:] = map(self._token_ids.__getitem__, tokens)
        return tuple(tokens), text

    def _process_like(self, first: TokenizedPrompt, query: Query, prompt: Prompt) -> TokenizedPrompt:
        """Processes a later prompt of a list. It shares the grammar and most sampling parameters with the first."""
        tokens, _ = self._tokenize(query, prompt)
        own = {"seed": _seed(query), "max_tokens": self._max_tokens(query, len(tokens))}
        return replace(first, tokens=tokens, sampling=first.sampling.model_copy(update=own))

    def _process_first(self, query: Query, prompt: Prompt) -> TokenizedPrompt:
        """Processes the query's first prompt, and builds the sampling parameters and the grammar."""
        chat = prompt if isinstance(prompt, Chat) else None
        tokens, text = self._tokenize(query, prompt)
        parser_config = self._parser_config(chat, text, query) if chat else ParserConfig()
        written = write_grammar(query.structured_output, chat, lambda text: self._model.token_for(text) is not None)
        grammar = None
        if written is not None:
            source, grammar_param = written
            grammar = self._grammar(source, query, parser_config)
        sampling = SamplingParams.model_validate(
            self._defaults.sampling
            | query.sampling_overrides
            | {
                "seed": _seed(query),
                "logit_bias": sorted(query.logit_bias.items()),
                "grammar": grammar,
                "top_logprobs": query.top_logprobs or 0,
                "prompt_logprobs": query.echo and query.top_logprobs is not None,
                "min_tokens": query.min_tokens,
                "max_tokens": self._max_tokens(query, len(tokens)),
                "stop_tokens": (*query.stops.tokens, *(() if query.ignore_eos else self._model.stop_tokens)),
            }
        )
        needs = _needed_capabilities(query, sampling)
        if written is not None:
            needs["grammar"] = grammar_param
        return TokenizedPrompt(tokens, sampling, query.max_tokens is None, _cache_salt(query), needs, parser_config)

    def _max_tokens(self, query: Query, prompt_tokens: int) -> int:
        """Returns the reply's token limit.

        A default shrinks to fit the context, but a client's limit that does not fit is an error.
        """
        room = self._model.max_model_len - prompt_tokens
        if (query.max_tokens or 1) > room:
            raise too_long(self._model.max_model_len, prompt_tokens, query.max_tokens)
        if query.max_tokens is None:
            limit = min(room, self._defaults.max_tokens or query.api_default_max_tokens or room)
        else:
            limit = max(1, query.max_tokens)  # For a limit of 0, one token is generated and not shown.
        if query.min_tokens > limit:
            raise invalid("min_tokens", f"`min_tokens` is {query.min_tokens}, and the reply can have only {limit}")
        return limit

    def _parser_config(self, chat: Chat, text: str, query: Query) -> ParserConfig:
        """Works out from the chat and its rendered text whether the reply may contain reasoning and tool calls."""
        if chat.thinking and not self._model.supports_reasoning:
            raise unavailable(chat.thinking_param, "reasoning")
        tool_format = GRAMMAR_TOOL_FORMAT if chat.must_call or query.structured_output else self._model.tool_format
        if chat.callable_tools and tool_format is None:
            raise unavailable("tools", "tools")

        tail = text.rstrip()
        return ParserConfig(
            may_think=self._model.supports_reasoning and not tail.endswith(END_THINK),
            is_thinking=self._model.supports_reasoning and tail.endswith(THINK),
            tool_format=tool_format if chat.callable_tools else None,
            schemas={tool.name: tool.parameters or {} for tool in chat.callable_tools},
            only_calls=chat.must_call,
            max_calls=chat.max_calls,
        )

    def _grammar(self, source: str, query: Query, parser_config: ParserConfig) -> Grammar:
        """Adds the model's end tokens to a grammar, and the reasoning tags that delay it until the reasoning ends."""
        if query.ignore_eos or not self._model.stop_tokens:
            raise invalid("ignore_eos", "a structured reply must be able to end, so it needs the model's end token")

        opening, closing = self._model.token_for(THINK), self._model.token_for(END_THINK)
        if parser_config.may_think and opening is not None and closing is not None:
            thinking = {"reasoning_tokens": (opening, closing), "starts_in_reasoning": parser_config.is_thinking}
            return Grammar.model_validate({"source": source, "end_tokens": self._model.stop_tokens} | thinking)
        if parser_config.is_thinking:
            raise invalid("enable_thinking", f"a structured reply can follow thinking only if {END_THINK} is one token")
        return Grammar(source=source, end_tokens=self._model.stop_tokens)


def _seed(query: Query) -> int:
    return secrets.randbits(64) if query.seed is None else query.seed % 2**64


def _cache_salt(query: Query) -> bytes:
    """Returns the request's namespace in every KV cache. Each pair of API key and `cache_salt` has its own."""
    if not query.client and not query.cache_salt:
        return b""
    client = hashlib.sha256(query.client).digest()  # Its fixed length tells where `cache_salt` begins.
    return hashlib.sha256(client + (query.cache_salt or "").encode()).digest()


def _needed_capabilities(query: Query, sampling: SamplingParams) -> dict[str, str]:
    """Returns the capabilities that the decode node must have, each with a field that asks for it."""
    needs = {
        need: name
        for name, need in _CAPABILITY_OF_FIELD.items()
        if getattr(sampling, name) != getattr(_NEUTRAL_SAMPLING, name)
    }
    asked = {
        "seed": query.seed is not None,
        "logprobs": query.top_logprobs is not None,
        "ignore_eos": query.ignore_eos,
        "stop_token_ids": query.stops.tokens,
        "cache_salt": query.cache_salt or query.client,
    }
    needs |= {name: name for name, is_asked in asked.items() if is_asked}
    return needs | ({"prompt_logprobs": "echo"} if sampling.prompt_logprobs else {})


def load_defaults(settings: RoutingSettings, files: ModelFiles) -> SamplingDefaults:
    """Reads the defaults from the checkpoint and the flags.

    Raises StartupError for one that is invalid or unsupported.
    """
    file, stored = _read_generation_config(settings.generation_config, files)
    for name, neutral in _UNSUPPORTED_GENERATION_KEYS.items():
        if stored.get(name) not in (None, neutral):
            advice = "remove it, or start with --generation-config none and set the --default-* flags"
            raise StartupError(f"{file}: {name} = {stored[name]!r:.80} is not supported; {advice}")

    values: dict[str, Any] = {name: stored.get(name) for name in OVERRIDABLE_SAMPLING_FIELDS}
    values["max_tokens"] = stored.get("max_new_tokens")
    if values["top_k"] == -1:
        values["top_k"] = 0
    if stored.get("do_sample") is False:
        values["temperature"] = 0
    for name in values:
        from_flag = getattr(settings, f"default_{name}")
        if from_flag is not None:
            values[name] = from_flag

    given = {name: value for name, value in values.items() if value is not None}
    try:
        checked = SamplingParams(**{"seed": 0, "max_tokens": 1} | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{file}: {first['loc'][0]} is {first['input']!r:.80}: {first['msg']}") from error
    sampling = {name: getattr(checked, name) for name in OVERRIDABLE_SAMPLING_FIELDS if name in given}
    return SamplingDefaults(sampling, checked.max_tokens if "max_tokens" in given else None)


def _read_generation_config(setting: str, files: ModelFiles) -> tuple[str, dict[str, Any]]:
    """Returns the name and the fields of the file with the defaults.

    As in transformers, config.json is the fallback.
    """
    if setting in ("none", "vllm"):
        return setting, {}
    if setting != "auto":
        path = Path(setting) / GENERATION_CONFIG if Path(setting).is_dir() else Path(setting)
        return str(path), read_json(path)
    if files.optional(GENERATION_CONFIG) is not None:
        return GENERATION_CONFIG, files.optional_json(GENERATION_CONFIG)

    config = files.config()
    nested = config.get("text_config")
    fields = (nested if isinstance(nested, dict) else {}) | {k: v for k, v in config.items() if v is not None}
    fields.pop("do_sample", None)  # Older transformers wrote its default, false, into configs that never chose it.
    return "config.json", fields
