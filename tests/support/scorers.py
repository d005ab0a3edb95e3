"""Runs the scorer of prompt compression in this process."""

from pd.compression.selection import ChunkSelector
from tests.support.engines import load_bare


def prefill_builder(model, **changes):
    """Returns a prefill node's engine builder, with no feature installed."""
    return load_bare(model, "prefill", **changes)


def shorten(scorer, prompt, fraction):
    selector = ChunkSelector(prompt)
    while selector.windows_left:
        *_, scores = scorer.score(selector.window(), b"")
        selector.add_scores(scores)
    return [token for start, end in selector.runs(fraction) for token in prompt[start:end]]
