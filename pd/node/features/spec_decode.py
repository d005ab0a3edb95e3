"""Installs speculative decoding (--speculate) on a decode node. The table of drafters is here."""

from collections.abc import Callable

from pd.node.builder import EngineBuilder
from pd.node.preflight import blamed_on
from pd.spec_decode.decoder import SpecDecoder
from pd.spec_decode.drafters.base import Drafter
from pd.spec_decode.drafters.draft_model import DraftModelDrafter
from pd.spec_decode.drafters.mtp import MTPDrafter, MTPRunner
from pd.spec_decode.drafters.ngram import NgramDrafter
from pd.worker.auxiliary_model import AuxiliaryModel
from pd.worker.worker import Worker

DRAFT_KV_TOKENS = 32_768
"""The most tokens in a draft model's pool. Speculation pays off only while few sequences are decoding."""


def load_draft_model(worker: Worker, name: str, report: Callable[[str], None]) -> AuxiliaryModel:
    """Loads the named model beside the worker's, and warms it up."""
    kv_tokens = min(DRAFT_KV_TOKENS, 2 * worker.plan.kv_tokens)
    with blamed_on("--draft-model"):
        model = AuxiliaryModel(worker, name, kv_tokens, worker.spec.settings.draft_tokens, report)
        model.warm_up(model.runner)
    return model


def _draft_model_drafter(builder: EngineBuilder) -> Drafter:
    assert builder.draft_model is not None
    return DraftModelDrafter(builder.draft_model)


def _mtp_drafter(builder: EngineBuilder) -> Drafter:
    assert isinstance(builder.runner, MTPRunner)
    return MTPDrafter(builder.runner)


DRAFTERS: dict[str, Callable[[EngineBuilder], Drafter]] = {
    "ngram": lambda _: NgramDrafter(),
    "draft": _draft_model_drafter,
    "mtp": _mtp_drafter,
}


def install_spec_decode(builder: EngineBuilder) -> None:
    """Makes the drafter that --speculate names, and adds the step hook that drafts and verifies tokens."""
    settings = builder.settings
    if settings.speculate == "none" or builder.role != "decode":
        return
    drafter = DRAFTERS[settings.speculate](builder)
    decoder = SpecDecoder(
        builder.scheduler,
        builder.runner.verify,
        drafter,
        settings.draft_tokens,
        builder.events,
        samples_trees_at_once=builder.worker.device.is_asynchronous,
    )
    builder.hooks.append(decoder)
    builder.capabilities.add("speculation")
