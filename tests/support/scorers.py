"""A scorer in this process."""

from dataclasses import replace
from unittest.mock import patch

from pd.compression.selection import ChunkSelector
from pd.node import loading
from tests.support.engines import load_model


def assemble(model, **changes):
    """A prefill node's, with nothing fitted to it."""
    made = []
    with patch.object(loading, "FEATURES", [made.append]):
        load_model(model, **changes)
    return replace(made[0], role="prefill")


def shorten(scorer, prompt, share):
    selection = ChunkSelector(prompt)
    while selection.windows_left:
        *_, scores = scorer.score(selection.window(), b"")
        selection.add_scores(scores)
    return [token for start, end in selection.runs(share) for token in prompt[start:end]]
