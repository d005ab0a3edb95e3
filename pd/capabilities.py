"""The features that /capabilities answers for. One that a node does not report is false."""

from collections.abc import Iterable
from typing import Any

from wire.messages import PROTOCOL_VERSION

ENGINE = "pd"

BUILT = ("ignore_eos", "logprobs", "prefix_cache", "seed", "temperature", "top_k", "top_p")
NOT_BUILT = (
    "beam_search",
    "cache_salt",
    "choices",
    "echo",
    "grammar",
    "logit_bias",
    "min_p",
    "min_tokens",
    "multimodal",
    "penalties",
    "priority",
    "prompt_lists",
    "reasoning",
    "speculation",
    "stop",
    "storage",
    "suffix",
    "template_options",
    "text_options",
    "tools",
)


def describe(profile: str, engine: str, present: Iterable[str]) -> dict[str, Any]:
    capabilities = dict.fromkeys((*BUILT, *NOT_BUILT, "exact"), False) | dict.fromkeys(present, True)
    return {
        "protocol_version": PROTOCOL_VERSION,
        "profile": profile,
        "engine": engine,
        "exact": capabilities["exact"],
        "capabilities": dict(sorted(capabilities.items())),
    }
