"""The fields of OpenAI's and vLLM's APIs that pd knows and cannot honour. Each is refused unless neutral."""

from typing import Any

from router.errors import invalid, unavailable

_FIELDS: dict[str, tuple[str, list[Any]]] = {
    # field: (the capability that it needs, the values that ask for nothing)
    "add_generation_prompt": ("template_options", [True]),
    "add_special_tokens": ("template_options", []),
    "allowed_token_ids": ("logit_bias", []),
    "audio": ("multimodal", []),
    "bad_words": ("logit_bias", [[]]),
    "best_of": ("choices", [1]),
    "cache_salt": ("cache_salt", []),
    "chat_template": ("template_options", []),
    "chat_template_kwargs": ("template_options", [{}]),
    "continue_final_message": ("template_options", [False]),
    "documents": ("template_options", [[]]),
    "echo": ("echo", [False]),
    "enable_thinking": ("reasoning", [False]),
    "frequency_penalty": ("penalties", [0]),
    "function_call": ("tools", ["none", "auto"]),
    "functions": ("tools", [[]]),
    "guided_choice": ("grammar", []),
    "guided_grammar": ("grammar", []),
    "guided_json": ("grammar", []),
    "guided_regex": ("grammar", []),
    "include_stop_str_in_output": ("stop", [False]),
    "length_penalty": ("beam_search", [1]),
    "logit_bias": ("logit_bias", [{}]),
    "logits_processors": ("logit_bias", [[]]),
    "min_p": ("min_p", [0]),
    "min_tokens": ("min_tokens", [0]),
    "modalities": ("multimodal", [["text"]]),
    "n": ("choices", [1]),
    "prediction": ("speculation", []),
    "presence_penalty": ("penalties", [0]),
    "priority": ("priority", [0]),
    "prompt_embeds": ("multimodal", []),
    "prompt_logprobs": ("echo", []),
    "reasoning_effort": ("reasoning", ["none"]),
    "repetition_penalty": ("penalties", [1]),
    "response_format": ("grammar", [{"type": "text"}]),
    "return_token_ids": ("text_options", [False]),
    "skip_special_tokens": ("text_options", [True]),
    "stop": ("stop", [[], ""]),
    "stop_token_ids": ("stop", [[]]),
    "store": ("storage", [False]),
    "structural_tag": ("grammar", []),
    "structured_outputs": ("grammar", [{}]),
    "suffix": ("suffix", [""]),
    "tool_call_id": ("tools", []),
    "tool_calls": ("tools", [[]]),
    "tool_choice": ("tools", ["none", "auto"]),
    "tools": ("tools", [[]]),
    "truncate_prompt_tokens": ("text_options", []),
    "use_beam_search": ("beam_search", [False]),
    "verbosity": ("reasoning", ["medium"]),
    "web_search_options": ("tools", []),
}
_ALSO_OBJECTS = ("function_call", "tool_choice")
_KINDS = {bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list", dict: "an object"}


def is_known(name: str, value: Any, path: str) -> bool:
    """Raises if the field is known and asks for something."""
    if name not in _FIELDS:
        return False
    capability, neutral = _FIELDS[name]
    if value is None:
        return True
    kinds = {_KINDS[type(each)] for each in neutral} | ({"an object"} if name in _ALSO_OBJECTS else set())
    if kinds and _KINDS[type(value)] not in kinds:
        raise invalid(path, f"`{path}` is {_KINDS[type(value)]}, but it should be {' or '.join(sorted(kinds))}")
    if value not in neutral:
        raise unavailable(path, capability)
    return True
