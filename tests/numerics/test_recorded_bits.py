"""Holds NUMERICS_VERSION to its promise: nodes of one version compute the same bits."""

import json

import pytest

from pd.backends.numerics import NUMERICS_VERSION
from pd.models.registry import MODELS
from tests.numerics.cases import CASES, compute
from tests.numerics.recording import VersionNotRaised, read_recording, write_recording
from tests.support.engines import load_model

ADVICE = "if the change is meant, raise NUMERICS_VERSION in pd/backends/numerics.py and run `python -m tests.numerics`"


@pytest.mark.parametrize("name", CASES)
def test_the_portable_kernels_compute_the_recorded_bits(name, tmp_path, cache):
    assert compute(CASES[name], tmp_path, cache) == read_recording()["cases"][name], ADVICE


def test_the_recording_is_of_this_version_and_covers_every_family():
    recording = read_recording()
    assert recording["numerics_version"] == NUMERICS_VERSION, "run `python -m tests.numerics`"
    assert recording["cases"].keys() == CASES.keys()
    assert {MODELS[case.model_type] for case in CASES.values()} == set(MODELS.values())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_arithmetic_id_follows_the_numerics_version(tiny, backend, monkeypatch):
    before = load_model(tiny, backend=backend).arithmetic_id
    monkeypatch.setattr("pd.worker.worker.NUMERICS_VERSION", NUMERICS_VERSION + 1)
    assert load_model(tiny, backend=backend).arithmetic_id != before


def test_recorded_bits_can_change_only_with_a_higher_version(tmp_path):
    path = tmp_path / "recorded.json"
    path.write_text(json.dumps({"numerics_version": 3, "cases": {"a": 1}}))
    for version, cases in [(3, {"a": 2}), (3, {}), (2, {"a": 1})]:
        with pytest.raises(VersionNotRaised, match="to 4"):
            write_recording(path, version, cases)

    write_recording(path, 3, {"a": 1, "b": 1})
    write_recording(path, 4, {"a": 2})
    assert read_recording(path) == {"numerics_version": 4, "cases": {"a": 2}}
