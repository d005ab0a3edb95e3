"""A forward pass over trees of draft tokens, through whole models."""

import pytest
import torch

from pd.core.batch import ScheduledSequence
from pd.models.parallel import TPGroup
from pd.worker.worker import Worker
from tests.support.checkpoints import TINY_VOCABULARY, random_prompt
from tests.support.engines import worker_spec
from tests.support.queued import QueuedDevice
from tests.support.trees import random_forest


def worker_for(model, role="decode", **changes):
    return Worker(worker_spec(model, role, **changes), TPGroup(), lambda text: None)


@pytest.mark.models
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "deepseek_v3", "glm_moe_dsa"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_each_draft_token_gets_the_logits_of_its_path_alone(family_model, monkeypatch, family, is_padded):
    if is_padded:
        monkeypatch.setattr("pd.worker.worker.Device", QueuedDevice)
    worker = worker_for(family_model(family), speculate="ngram", draft_tokens=40)
    worker.allocate_cache()
    executor = worker.executor
    forest = random_forest((14, 78), 7, 1 if worker.plan.state_slots else 3, vocabulary=TINY_VOCABULARY)
    tokens = [token for chain in forest.chains for token in chain.tokens]

    def logits(chains, rows):
        executor.forward(chains, kv_only=False)
        return executor.logits(rows).clone()

    for root_chain in (chain for chain in forest.chains if chain.parent < 0):
        prompt = ScheduledSequence(random_prompt(root_chain.start), 0, root_chain.pages, (-1, root_chain.states[0]))
        executor.forward([prompt], kv_only=True)
    together = logits(forest.chains, list(range(len(tokens))))

    for row, (path, root_chain) in enumerate(zip(forest.paths, forest.root_chains, strict=True)):
        whole = random_prompt(root_chain.start) + [tokens[ancestor] for ancestor in path]
        alone = logits([ScheduledSequence(whole, 0, list(range(8)), (-1, 0))], [len(whole) - 1])
        assert torch.equal(alone[0], together[row])


def test_only_a_decode_node_that_speculates_has_room_for_draft_tokens(family_model):
    def room(role, **changes):
        worker = worker_for(family_model("qwen3_5"), role, backend="reference", **changes)
        return torch.tensor([worker.limits.tokens, worker.limits.sequences, worker.plan.state_slots])

    assert (room("decode", speculate="ngram", draft_tokens=9) - room("decode")).tolist() == [9, 9, 9]
    assert (room("prefill", speculate="ngram", draft_tokens=9) - room("prefill")).tolist() == [0, 0, 0]
