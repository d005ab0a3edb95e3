"""Runs a model before any request does, so that no step pays for a first time, or is timed with it."""

from pd.core.sampling import draw_at
from pd.engine import Work
from pd.errors import StartupError
from pd.node.share import Share
from pd.passes import ModelPasses
from pd.runner import ModelRunner
from wire.messages import Sampling


def warm_up(runner: ModelRunner, passes: ModelPasses, share: Share) -> None:
    """Each kind of pass, at each bucket. The largest goes first, so that the others can use its memory."""
    draw, limits = draw_at(Sampling(seed=0, max_tokens=1), 1), share.limits
    for rows in sorted({1, *(bucket for bucket in share.device.buckets if bucket <= limits.rows)}, reverse=True):
        tokens, start, pages, states, *_ = passes.filler(rows)
        for draws in ({}, dict.fromkeys(range(min(rows, limits.sequences)), draw)):
            if None in runner([Work(tokens, start, pages, draws, states=states)]):
                raise StartupError("the model's logits are not numbers; its weights are damaged")
