"""The features that /capabilities answers for. One that a node does not report is false."""

from collections.abc import Iterable
from typing import Any

from wire.messages import PROTOCOL_VERSION

ENGINE = "pd"

OF_THE_CACHE = ("cache_salt", "prefix_cache")
OF_THE_SAMPLER = (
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
LOSSY = ("bounded_residency", "prompt_compression")
ACCELERATIONS = ("speculation", "offload", *LOSSY)
OF_NODES = (*OF_THE_CACHE, *OF_THE_SAMPLER, *ACCELERATIONS, "grammar", "exact", "vendor_matmul")
OF_ROUTERS = ("chat", "choices", "echo", "prompt_lists", "reasoning", "stop", "tool_choice", "tools")
NOT_BUILT = (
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
    capabilities = dict.fromkeys((*OF_NODES, *OF_ROUTERS, *NOT_BUILT), False) | dict.fromkeys(present, True)
    return {
        "protocol_version": PROTOCOL_VERSION,
        "profile": profile,
        "engine": engine,
        "exact": capabilities["exact"],
        "capabilities": dict(sorted(capabilities.items())),
    }
