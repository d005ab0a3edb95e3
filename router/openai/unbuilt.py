"""The fields of OpenAI's and vLLM's APIs that pd knows and cannot honour. Each is refused unless neutral."""

from typing import Any

from router.errors import invalid, unavailable

_FIELDS: dict[str, tuple[str, list[Any]]] = {
    # field: (the capability that it needs, the values that ask for nothing)
    "allowed_token_ids": ("logit_filters", []),
    "audio": ("multimodal", []),
    "bad_words": ("logit_filters", [[]]),
    "best_of": ("beam_search", [1]),
    "chat_template": ("template_options", []),
    "continue_final_message": ("template_options", [False]),
    "documents": ("template_options", [[]]),
    "echo": ("text_options", [False]),  # in a chat
    "function_call": ("legacy_functions", ["none", "auto", {}]),
    "functions": ("legacy_functions", [[]]),
    "length_penalty": ("beam_search", [1]),
    "logits_processors": ("logit_filters", [[]]),
    "modalities": ("multimodal", [["text"]]),
    "prediction": ("predicted_outputs", []),
    "priority": ("priority", [0]),
    "prompt_embeds": ("multimodal", []),
    "prompt_logprobs": ("text_options", []),
    "return_token_ids": ("text_options", [False]),
    "store": ("storage", [False]),
    "suffix": ("suffix", [""]),
    "truncate_prompt_tokens": ("text_options", []),
    "use_beam_search": ("beam_search", [False]),
    "verbosity": ("text_options", ["medium"]),
    "web_search_options": ("hosted_tools", []),
}
OF_MESSAGES = ("audio", "function_call")
"""The others count only at the top of a body."""

_KINDS = {bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list", dict: "an object"}


def is_known(name: str, value: Any, path: str) -> bool:
    """Raises if the field is known and asks for something."""
    if name not in _FIELDS:
        return False
    capability, neutral = _FIELDS[name]
    if value is None:
        return True
    kinds = {_KINDS[type(each)] for each in neutral}
    if kinds and _KINDS[type(value)] not in kinds:
        raise invalid(path, f"`{path}` is {_KINDS[type(value)]}, but it should be {' or '.join(sorted(kinds))}")
    if value not in neutral:
        raise unavailable(path, capability)
    return True
