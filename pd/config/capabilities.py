"""Names the features that /capabilities reports. A feature that a process does not claim is reported as false."""

from collections.abc import Iterable
from typing import Any

from wire.messages import PROTOCOL_VERSION

ENGINE = "pd"

CACHE_CAPABILITIES = ("cache_salt", "prefix_cache")
SAMPLER_CAPABILITIES = (
    "ignore_eos",
    "logit_bias",
    "logprobs",
    "min_p",
    "min_tokens",
    "penalties",
    "prompt_logprobs",
    "seed",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
)
SPARSE_KV = "bounded_residency"  # the API's name for sparse KV
LOSSY_FEATURES = (SPARSE_KV, "prompt_compression")
OPTIONAL_FEATURES = ("speculation", "offload", *LOSSY_FEATURES)
NODE_CAPABILITIES = (
    *CACHE_CAPABILITIES,
    *SAMPLER_CAPABILITIES,
    *OPTIONAL_FEATURES,
    "grammar",
    "exact",
    "vendor_matmul",
)
ROUTER_CAPABILITIES = ("chat", "choices", "echo", "prompt_lists", "reasoning", "stop", "tool_choice", "tools")
UNSUPPORTED_CAPABILITIES = (
    "beam_search",
    "engine_internals",
    "grammar_options",
    "hosted_tools",
    "legacy_functions",
    "logit_filters",
    "lora",
    "multimodal",
    "predicted_outputs",
    "priority",
    "reasoning_options",
    "storage",
    "suffix",
    "template_options",
    "text_options",
)


def describe(profile: str, engine: str, present: Iterable[str]) -> dict[str, Any]:
    """Returns the body of /capabilities for a process that has the `present` features."""
    capabilities = dict.fromkeys(
        (*NODE_CAPABILITIES, *ROUTER_CAPABILITIES, *UNSUPPORTED_CAPABILITIES), False
    ) | dict.fromkeys(present, True)
    return {
        "protocol_version": PROTOCOL_VERSION,
        "profile": profile,
        "engine": engine,
        "exact": capabilities["exact"],
        "capabilities": dict(sorted(capabilities.items())),
    }
