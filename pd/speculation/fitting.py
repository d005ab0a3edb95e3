"""Fits speculation to a node. The table of drafters is here."""

from collections.abc import Callable

from pd.node.assembly import Assembly
from pd.node.companion import Companion
from pd.node.preflight import blamed_on
from pd.node.warming import warm_up
from pd.speculation.drafter import Drafter
from pd.speculation.lookup import Lookup
from pd.speculation.mtp import OwnLayer, PredictingRunner
from pd.speculation.small_model import SmallModel
from pd.speculation.speculator import Speculator

DRAFT_KV_TOKENS = 32_768
"""The most in a draft model's pool. Trees pay for a few streams only."""


def _small_model(assembly: Assembly) -> Drafter:
    settings = assembly.settings
    assert settings.draft_model is not None
    kv_tokens = min(DRAFT_KV_TOKENS, 2 * assembly.share.size.kv_tokens)
    model = Companion(assembly, "--draft-model", settings.draft_model, kv_tokens, settings.draft_tokens)
    with blamed_on("--draft-model"):
        warm_up(model.runner, model.passes, model)
    return SmallModel(model)


def _own_layer(assembly: Assembly) -> Drafter:
    assert isinstance(assembly.runner, PredictingRunner)
    return OwnLayer(assembly.runner)


DRAFTERS: dict[str, Callable[[Assembly], Drafter]] = {
    "ngram": lambda _: Lookup(),
    "draft": _small_model,
    "mtp": _own_layer,
}


def fit_speculation(assembly: Assembly) -> None:
    settings = assembly.settings
    if settings.speculate == "none" or assembly.role != "decode":
        return
    drafter = DRAFTERS[settings.speculate](assembly)
    verify, most = assembly.runner.verify, settings.draft_tokens
    assembly.aids.append(Speculator(assembly.scheduler, verify, drafter, most, assembly.events))
    assembly.additions.capabilities.add("speculation")
