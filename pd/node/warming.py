"""Runs a model before any request does, so that no step pays for a first time, or is timed with it."""

from pd.core.sampling import sampling_at
from pd.engine import Work
from pd.errors import StartupError
from pd.node.share import Worker
from pd.passes import LocalExecutor
from pd.runner import ModelRunner
from wire.messages import SamplingParams


def warm_up(runner: ModelRunner, passes: LocalExecutor, share: Worker) -> None:
    """Each kind of pass, at each bucket. The largest goes first, so that the others can use its memory."""
    draw, limits = sampling_at(SamplingParams(seed=0, max_tokens=1), 1), share.limits
    for rows in sorted(
        {1, *(bucket for bucket in share.device.graph_batch_sizes if bucket <= limits.tokens)}, reverse=True
    ):
        tokens, start, pages, states, *_ = passes.padding_sequence(rows)
        for draws in ({}, dict.fromkeys(range(min(rows, limits.sequences)), draw)):
            if None in runner([Work(tokens, start, pages, draws, states=states)]):
                raise StartupError("the model's logits are not numbers; its weights are damaged")
