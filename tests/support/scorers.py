"""Runs the scorer of prompt compression in this process."""

from pd.compression.selection import ChunkSelector
from tests.support.engines import load_bare


def scorer_of(model, scoring_model, **changes):
    """Returns the scorer of a prefill node that serves `model`."""
    return load_bare(model, "prefill", compress_above=256, compress_model=str(scoring_model), **changes).scorer


def shorten(scorer, prompt, fraction):
    selector = ChunkSelector(prompt)
    while selector.windows_left:
        *_, scores = scorer.score(selector.window(), b"")
        selector.add_scores(scores)
    return [token for start, end in selector.runs(fraction) for token in prompt[start:end]]
