"""The fields of OpenAI's, vLLM's and SGLang's APIs that would change a reply, and that pd cannot honour.

Each is refused by name unless its value asks for nothing. There is one table for each kind of object in a body.
"""

from router.api.validation import UnsupportedField

_OFF = (False,)
_ON = (True,)

UNSUPPORTED_BODY_FIELDS = {
    # OpenAI's
    "audio": UnsupportedField("multimodal"),
    "best_of": UnsupportedField("beam_search", (1,)),
    "echo": UnsupportedField("text_options", _OFF),  # in a chat
    "function_call": UnsupportedField("legacy_functions", ("none", "auto", {})),
    "functions": UnsupportedField("legacy_functions", ([],)),
    "modalities": UnsupportedField("multimodal", (["text"],)),
    "moderation": UnsupportedField("hosted_tools"),
    "prediction": UnsupportedField("predicted_outputs"),
    "store": UnsupportedField("storage", _OFF),
    "suffix": UnsupportedField("suffix", ("",)),
    "verbosity": UnsupportedField("text_options", ("medium",)),
    "web_search_options": UnsupportedField("hosted_tools"),
    # vLLM's
    "allowed_token_ids": UnsupportedField("logit_filters"),
    "bad_words": UnsupportedField("logit_filters", ([],)),
    "chat_template": UnsupportedField("template_options"),
    "continue_final_message": UnsupportedField("template_options", _OFF),
    "documents": UnsupportedField("template_options", ([],)),
    "ec_transfer_params": UnsupportedField("engine_internals", ({},)),
    "guided_whitespace_pattern": UnsupportedField("grammar_options"),
    "include_reasoning": UnsupportedField("reasoning_options", _ON),
    "kv_transfer_params": UnsupportedField("engine_internals", ({},)),
    "length_penalty": UnsupportedField("beam_search", (1,)),
    "logits_processors": UnsupportedField("logit_filters", ([],)),
    "logprob_token_ids": UnsupportedField("text_options", ([],)),
    "priority": UnsupportedField("priority", (0,)),
    "prompt_embeds": UnsupportedField("multimodal"),
    "prompt_logprobs": UnsupportedField("text_options"),
    "repetition_detection": UnsupportedField("text_options"),
    "return_prompt_text": UnsupportedField("text_options", _OFF),
    "return_token_ids": UnsupportedField("text_options", _OFF),
    "return_token_offsets": UnsupportedField("text_options", _OFF),
    "return_weight_versions": UnsupportedField("engine_internals", _OFF),
    "thinking_token_budget": UnsupportedField("reasoning_options", (-1,)),
    "truncate_prompt_tokens": UnsupportedField("text_options"),
    "use_beam_search": UnsupportedField("beam_search", _OFF),
    "vllm_xargs": UnsupportedField("engine_internals", ({},)),
    "watermarking": UnsupportedField("logit_filters", _OFF),
    # SGLang's
    "beam_width": UnsupportedField("beam_search", (1,)),
    "custom_logit_processor": UnsupportedField("logit_filters", ("", [])),
    "custom_params": UnsupportedField("logit_filters", ({},)),
    "input_ids": UnsupportedField("template_options"),
    "lora_path": UnsupportedField("lora", ("", [])),
    "return_cached_tokens_details": UnsupportedField("engine_internals", _OFF),
    "return_flat_raw_output_top_logprobs": UnsupportedField("engine_internals", _OFF),
    "return_flat_raw_sampling_mask": UnsupportedField("engine_internals", _OFF),
    "return_hidden_states": UnsupportedField("engine_internals", (False, "")),
    "return_input_ids_in_sglext": UnsupportedField("text_options", _OFF),
    "return_meta_info": UnsupportedField("engine_internals", _OFF),
    "return_output_ids_in_sglext": UnsupportedField("text_options", _OFF),
    "return_prompt_token_ids": UnsupportedField("text_options", _OFF),
    "return_routed_experts": UnsupportedField("engine_internals", _OFF),
    "return_sampling_mask": UnsupportedField("engine_internals", _OFF),
    "return_spec_tokens_details": UnsupportedField("engine_internals", _OFF),
    "sampling_params": UnsupportedField("text_options", ({},)),
    "separate_reasoning": UnsupportedField("reasoning_options", _ON),
    "session_params": UnsupportedField("storage", ({},)),
    "stop_regex": UnsupportedField("text_options", ("", [])),
    "stream_reasoning": UnsupportedField("reasoning_options", _ON),
    "task": UnsupportedField("template_options"),
    "watermark": UnsupportedField("logit_filters", ({}, {"enabled": False})),
}

UNSUPPORTED_DETOKENIZE_FIELDS = {"skip_special_tokens": UnsupportedField("text_options", _OFF)}

UNSUPPORTED_MESSAGE_FIELDS = {
    "audio": UNSUPPORTED_BODY_FIELDS["audio"],
    "function_call": UNSUPPORTED_BODY_FIELDS["function_call"],
    "prefix": UnsupportedField("template_options", _OFF),
    "task": UNSUPPORTED_BODY_FIELDS["task"],
    "tools": UnsupportedField("template_options", ([],)),
}

UNSUPPORTED_TOOL_FIELDS = {"defer_loading": UnsupportedField("template_options", _OFF)}

UNSUPPORTED_THINKING_FIELDS = {
    "budget_tokens": UnsupportedField("reasoning_options"),
    "exclude": UnsupportedField("reasoning_options", _OFF),
    "max_tokens": UnsupportedField("reasoning_options"),
}

UNSUPPORTED_STREAM_OPTIONS = {"include_internal_content": UnsupportedField("engine_internals", _OFF)}

UNSUPPORTED_STRUCTURED_OUTPUT_FIELDS = {
    "at_least_one": UnsupportedField("grammar_options", _OFF),
    "disable_additional_properties": UnsupportedField("grammar_options", _OFF),
    "format": UnsupportedField("grammar_options"),
    "whitespace_pattern": UnsupportedField("grammar_options"),
}
