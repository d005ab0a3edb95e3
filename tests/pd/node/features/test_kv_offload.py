"""KV offloading as start-up installs it, on real models."""

import time
from types import SimpleNamespace

import pytest

from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.node.features.kv_offload import install_kv_offload
from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.prices import make_restoring_free


def reply(loaded, prompt):
    """Returns the reply's tokens with their logprobs, and how many of the prompt's were computed."""
    engine = loaded.engine
    request = sequence(prompt, 4)
    tokens = []
    before = engine.stats().prompt_tokens_computed
    deadline = time.monotonic() + 60
    engine.submit(request)
    while not request.finish:
        assert time.monotonic() < deadline
        engine._scheduler.kv_loader.poll()
        tokens += [token for output in engine.step() for token in output.tokens]
    return tokens, engine.stats().prompt_tokens_computed - before


@pytest.mark.features
@pytest.mark.parametrize("family", [None, "qwen3_5"])
def test_a_real_model_gives_the_same_bits_from_restored_pages_and_snapshots(tiny, family_model, monkeypatch, family):
    make_restoring_free(monkeypatch.setattr)
    model = family_model(family) if family else tiny
    prompts = [[number, *random_prompt(100)] for number in range(20)]
    plain = load_model(model)
    expected = [run(plain.engine, [sequence(prompt, 4)])[0] for prompt in prompts]

    loaded = load_model(model, kv_tokens=256, offload=True, offload_host_gib=0.1, offload_disk_gib=0)
    for computed in (101, 101 - 96):
        assert [reply(loaded, prompt) for prompt in prompts] == [(tokens, computed) for tokens in expected]
    assert loaded.engine.stats().events["offload_restored_host"] == 20 * (6 + bool(family))
    assert "offload" in loaded.capabilities


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offload_host_gib": 2**20}, "too little memory: .* lower --offload-host-gib"),
        ({"offload_host_gib": 0, "offload_dir": __file__}, "cannot keep pages in .* another --offload-dir"),
    ],
)
def test_what_cannot_work_stops_start_up(changes, words):
    layout = SimpleNamespace(page_bytes=8192, state_bytes=0)
    builder = SimpleNamespace(
        role="decode",
        settings=NodeSettings(offload=True, **changes),
        worker=SimpleNamespace(plan=SimpleNamespace(layout=layout), memory=SimpleNamespace(on_device=False, size=0)),
        scheduler=None,
        events=None,
    )
    with pytest.raises(StartupError, match=words):
        install_kv_offload(builder)
