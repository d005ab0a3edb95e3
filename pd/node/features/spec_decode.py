"""Fits speculation to a node. The table of drafters is here."""

from collections.abc import Callable

from pd.node.builder import EngineBuilder
from pd.node.preflight import blamed_on
from pd.spec_decode.decoder import SpecDecoder
from pd.spec_decode.drafters.base import Drafter
from pd.spec_decode.drafters.draft_model import DraftModelDrafter
from pd.spec_decode.drafters.mtp import MTPDrafter, MTPRunner
from pd.spec_decode.drafters.ngram import NgramDrafter
from pd.worker.auxiliary_model import AuxiliaryModel
from pd.worker.worker import warm_up

DRAFT_KV_TOKENS = 32_768
"""The most in a draft model's pool. Trees pay for a few streams only."""


def _small_model(assembly: EngineBuilder) -> Drafter:
    settings = assembly.settings
    assert settings.draft_model is not None
    kv_tokens = min(DRAFT_KV_TOKENS, 2 * assembly.worker.plan.kv_tokens)
    model = AuxiliaryModel(assembly, "--draft-model", settings.draft_model, kv_tokens, settings.draft_tokens)
    with blamed_on("--draft-model"):
        warm_up(model.runner, model.executor, model)
    return DraftModelDrafter(model)


def _own_layer(assembly: EngineBuilder) -> Drafter:
    assert isinstance(assembly.runner, MTPRunner)
    return MTPDrafter(assembly.runner)


DRAFTERS: dict[str, Callable[[EngineBuilder], Drafter]] = {
    "ngram": lambda _: NgramDrafter(),
    "draft": _small_model,
    "mtp": _own_layer,
}


def install_spec_decode(assembly: EngineBuilder) -> None:
    settings = assembly.settings
    if settings.speculate == "none" or assembly.role != "decode":
        return
    drafter = DRAFTERS[settings.speculate](assembly)
    verify, most = assembly.runner.verify, settings.draft_tokens
    assembly.hooks.append(SpecDecoder(assembly.scheduler, verify, drafter, most, assembly.events))
    assembly.additions.capabilities.add("speculation")
