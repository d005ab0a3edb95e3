"""Runs the scorer of prompt compression in this process."""

from dataclasses import replace
from unittest.mock import patch

from pd.compression.selection import ChunkSelector
from pd.node import loading
from tests.support.engines import load_model


def assemble(model, **changes):
    """Returns a prefill node's engine builder, with no feature installed."""
    made = []
    with patch.object(loading, "FEATURES", [made.append]):
        load_model(model, **changes)
    return replace(made[0], role="prefill")


def shorten(scorer, prompt, fraction):
    selector = ChunkSelector(prompt)
    while selector.windows_left:
        *_, scores = scorer.score(selector.window(), b"")
        selector.add_scores(scores)
    return [token for start, end in selector.runs(fraction) for token in prompt[start:end]]
