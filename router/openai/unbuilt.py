"""The fields of OpenAI's, vLLM's and SGLang's APIs that would change a reply, and that pd cannot honour.

Each is refused by name unless its value asks for nothing. There is one table for each kind of object in a body.
"""

from typing import Any, NamedTuple

from router.errors import invalid, unavailable

_KINDS = {bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list", dict: "an object"}


class Unsupported(NamedTuple):
    capability: str
    neutral: tuple[Any, ...] = ()
    """The values, besides null, that ask for nothing."""

    def check(self, value: Any, path: str) -> None:
        """Raises if the value asks for something."""
        kinds = {_KINDS[type(each)] for each in self.neutral}
        if kinds and _KINDS[type(value)] not in kinds:
            raise invalid(path, f"`{path}` is {_KINDS[type(value)]}, but it should be {' or '.join(sorted(kinds))}")
        if value not in self.neutral:
            raise unavailable(path, self.capability)


_OFF = (False,)
_ON = (True,)

OF_BODIES = {
    # OpenAI's
    "audio": Unsupported("multimodal"),
    "best_of": Unsupported("beam_search", (1,)),
    "echo": Unsupported("text_options", _OFF),  # in a chat
    "function_call": Unsupported("legacy_functions", ("none", "auto", {})),
    "functions": Unsupported("legacy_functions", ([],)),
    "modalities": Unsupported("multimodal", (["text"],)),
    "moderation": Unsupported("hosted_tools"),
    "prediction": Unsupported("predicted_outputs"),
    "store": Unsupported("storage", _OFF),
    "suffix": Unsupported("suffix", ("",)),
    "verbosity": Unsupported("text_options", ("medium",)),
    "web_search_options": Unsupported("hosted_tools"),
    # vLLM's
    "allowed_token_ids": Unsupported("logit_filters"),
    "bad_words": Unsupported("logit_filters", ([],)),
    "chat_template": Unsupported("template_options"),
    "continue_final_message": Unsupported("template_options", _OFF),
    "documents": Unsupported("template_options", ([],)),
    "ec_transfer_params": Unsupported("engine_internals", ({},)),
    "guided_whitespace_pattern": Unsupported("grammar_options"),
    "include_reasoning": Unsupported("reasoning_options", _ON),
    "kv_transfer_params": Unsupported("engine_internals", ({},)),
    "length_penalty": Unsupported("beam_search", (1,)),
    "logits_processors": Unsupported("logit_filters", ([],)),
    "logprob_token_ids": Unsupported("text_options", ([],)),
    "priority": Unsupported("priority", (0,)),
    "prompt_embeds": Unsupported("multimodal"),
    "prompt_logprobs": Unsupported("text_options"),
    "repetition_detection": Unsupported("text_options"),
    "return_prompt_text": Unsupported("text_options", _OFF),
    "return_token_ids": Unsupported("text_options", _OFF),
    "return_token_offsets": Unsupported("text_options", _OFF),
    "return_weight_versions": Unsupported("engine_internals", _OFF),
    "thinking_token_budget": Unsupported("reasoning_options", (-1,)),
    "truncate_prompt_tokens": Unsupported("text_options"),
    "use_beam_search": Unsupported("beam_search", _OFF),
    "vllm_xargs": Unsupported("engine_internals", ({},)),
    "watermarking": Unsupported("logit_filters", _OFF),
    # SGLang's
    "beam_width": Unsupported("beam_search", (1,)),
    "custom_logit_processor": Unsupported("logit_filters", ("", [])),
    "custom_params": Unsupported("logit_filters", ({},)),
    "input_ids": Unsupported("template_options"),
    "lora_path": Unsupported("lora", ("", [])),
    "return_cached_tokens_details": Unsupported("engine_internals", _OFF),
    "return_flat_raw_output_top_logprobs": Unsupported("engine_internals", _OFF),
    "return_flat_raw_sampling_mask": Unsupported("engine_internals", _OFF),
    "return_hidden_states": Unsupported("engine_internals", (False, "")),
    "return_input_ids_in_sglext": Unsupported("text_options", _OFF),
    "return_meta_info": Unsupported("engine_internals", _OFF),
    "return_output_ids_in_sglext": Unsupported("text_options", _OFF),
    "return_prompt_token_ids": Unsupported("text_options", _OFF),
    "return_routed_experts": Unsupported("engine_internals", _OFF),
    "return_sampling_mask": Unsupported("engine_internals", _OFF),
    "return_spec_tokens_details": Unsupported("engine_internals", _OFF),
    "sampling_params": Unsupported("text_options", ({},)),
    "separate_reasoning": Unsupported("reasoning_options", _ON),
    "session_params": Unsupported("storage", ({},)),
    "stop_regex": Unsupported("text_options", ("", [])),
    "stream_reasoning": Unsupported("reasoning_options", _ON),
    "task": Unsupported("template_options"),
    "watermark": Unsupported("logit_filters", ({}, {"enabled": False})),
}

OF_DETOKENIZE = {"skip_special_tokens": Unsupported("text_options", _OFF)}

OF_MESSAGES = {
    "audio": OF_BODIES["audio"],
    "function_call": OF_BODIES["function_call"],
    "prefix": Unsupported("template_options", _OFF),
    "task": OF_BODIES["task"],
    "tools": Unsupported("template_options", ([],)),
}

OF_TOOLS = {"defer_loading": Unsupported("template_options", _OFF)}

OF_THINKING = {
    "budget_tokens": Unsupported("reasoning_options"),
    "exclude": Unsupported("reasoning_options", _OFF),
    "max_tokens": Unsupported("reasoning_options"),
}

OF_STREAM_OPTIONS = {"include_internal_content": Unsupported("engine_internals", _OFF)}

OF_STRUCTURES = {
    "at_least_one": Unsupported("grammar_options", _OFF),
    "disable_additional_properties": Unsupported("grammar_options", _OFF),
    "format": Unsupported("grammar_options"),
    "whitespace_pattern": Unsupported("grammar_options"),
}
