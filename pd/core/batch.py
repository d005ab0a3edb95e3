"""The input of a forward pass: a list with one ScheduledSequence for each sequence in the batch."""

from dataclasses import dataclass, field

from pd.core.sampling import LogitsContext, RowSampling
from pd.core.sequence import NO_STATE

NO_PARENT = -1


@dataclass(slots=True)
class ScheduledSequence:
    """The tokens that one sequence computes in a forward pass, where their KV goes, and what to sample from them.

    Runners treat it as immutable. The engine completes an entry that it has scheduled ahead when its step comes.
    """

    tokens: list[int]
    """With overlap scheduling, ~n is a placeholder for the n-th token that the previous step samples."""

    start: int
    """How many tokens come before this entry's first one in `pages`."""

    pages: list[int]
    """The page table. The executor remembers the list, so pages may be appended to it later, but none replaced."""

    states: tuple[int, int] = (NO_STATE, NO_STATE)
    """The slots that recurrent state is read from and written to."""

    num_dropped_tokens: int = 0
    """How many tokens sparse KV has left out of `pages`. The first token's position is `start` plus this."""

    prefill_end: int = 0
    """The tokens before this place in `pages` take the prefill formula, in the operations that have two formulas."""

    parent: int = NO_PARENT
    """For a branch of a draft tree: the earlier entry of the batch that holds the token before this one's first."""

    # Only rank 0 uses the remaining fields, so they are not sent to the other ranks.

    samplings: dict[int, RowSampling] = field(default_factory=dict)
    """How to sample from a token's logits, by that token's index in `tokens`, in rising order."""

    logits_context: LogitsContext | None = None
    """What the logits processors need for the last token's logits."""

    next_token: int | None = None
    """The token after the last one, if it is known. The MTP layer takes it as input."""
