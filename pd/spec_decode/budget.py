"""Decides how much to speculate, from measured acceptance rates and measured step times.

Time is counted in baseline steps. A baseline step decodes the same number of sequences without draft tokens.

The budget keeps a time credit. A step adds the time that its accepted tokens saved, and subtracts the time that
drafting and verification added. Drafting goes on only while the credit is positive. Each step also earns
EXPLORATION_RATE, so drafting is tried again now and then, and drafts that never pay off cost about that fraction of
the time in the long run.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import median, median_low

from pd.core.sampling import GREEDY_BELOW
from pd.core.sequence import Sequence
from pd.spec_decode.drafters.base import DraftNode, DraftToken

PRIOR_TRIES = 2
"""A drafter's own estimate for a draft token weighs as much as this many observations."""

DECAY = 0.99
"""The weight that a bucket's earlier observations keep with each new one."""

BASELINE_INTERVAL_STEPS = 32
"""After this many steps, one step drafts nothing, so that the baseline is measured again."""

SAMPLES = 5
"""Each time is the median of up to this many recent measurements."""

EXPIRY_STEPS = 256
"""A cost that is not measured for this many steps is forgotten, or one slow spell would bar that tree size for ever."""

INITIAL_SLOPE = 0.02
"""The assumed cost of verifying one draft token, in baseline steps, until that is measured."""

EXPLORATION_RATE = 0.01
"""The credit that every step earns, in baseline steps."""

INITIAL_CREDIT = 20.0
"""The first credit for a batch of one. A larger batch has less to gain, so this is divided by its size."""

MAX_CREDIT = 50.0
MAX_CHARGE = 10.0
"""The most that one step can cost the credit, since the process may have been paused during it."""

COOLDOWN_STEPS = 1000
"""Drafting stops for this many steps after a speculative step has raised."""


class AcceptanceRates:
    """Tracks how often the draft tokens of each bucket were right recently, separately for greedy sampling."""

    def __init__(self) -> None:
        self._hits_and_tries: dict[Hashable, tuple[float, float]] = {}

    def estimate(self, sequence: Sequence, draft: DraftToken) -> float:
        """Returns the probability that a draft token is accepted, given that its parent is."""
        hits, tries = self._hits_and_tries.get(_bucket(sequence, draft), (0, 0))
        return (hits + PRIOR_TRIES * draft.prior) / (tries + PRIOR_TRIES)

    def update(self, root: DraftNode, sampled: list[int]) -> None:
        """Updates the rates from the tokens that were sampled for one tree.

        Draft tokens that were proposed but not verified count too, so a rate that is too low to be chosen can recover.
        """
        for node, token in root.along(sampled):
            for child in (node.children or {}).values():
                assert child.draft is not None
                bucket = _bucket(root.sequence, child.draft)
                hits, tries = self._hits_and_tries.get(bucket, (0, 0))
                self._hits_and_tries[bucket] = DECAY * hits + (child.draft.token == token), DECAY * tries + 1


def _bucket(sequence: Sequence, draft: DraftToken) -> Hashable:
    assert sequence.sampling is not None
    return draft.bucket, sequence.sampling.temperature < GREEDY_BELOW


class SpecBudget:
    """Measures what speculative steps cost and save, and says whether the next step may draft."""

    def __init__(self) -> None:
        # Credits are kept by the batch size's bit length, so a large batch cannot spend what a lone sequence saved.
        self._credits: dict[int, float] = {}
        self._steps = 0
        self._cooldown_until = 0
        self._baseline_s: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._baseline_at: dict[int, int] = {}

        # A slope is the cost of one draft token. Its size class is the bit lengths of batch size and draft count.
        self._slopes: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._tried_at: dict[tuple[int, int], int] = {}

    def may_draft(self, batch_size: int) -> bool:
        """Returns whether there is a recent baseline, a positive credit and no cooldown."""
        measured_at = self._baseline_at.get(batch_size, -BASELINE_INTERVAL_STEPS)
        is_measured = self._steps - measured_at < BASELINE_INTERVAL_STEPS
        return is_measured and self.has_credit(batch_size)

    def has_credit(self, batch_size: int) -> bool:
        """Returns whether there is a positive credit and no cooldown."""
        return self.credit(batch_size) > 0 and self._steps >= self._cooldown_until

    def credit(self, batch_size: int) -> float:
        """Returns the time credit for batches of about this size, in baseline steps."""
        return self._credits.get(batch_size.bit_length(), INITIAL_CREDIT / batch_size)

    def baseline_s(self, batch_size: int) -> float:
        """Returns the duration of a baseline step."""
        return median(self._baseline_s[batch_size])

    def step_costs(self, batch_size: int, max_drafts: int) -> list[float]:
        """Returns the cost of a step with 0, 1, 2, ... draft tokens, in baseline steps.

        The list ends at `max_drafts`, or at about twice as many draft tokens as have been measured.
        """
        sizes = range(1, max_drafts.bit_length() + 1)  # Size n covers the counts from 2**(n - 1) to 2**n - 1.
        known = [self._slope((batch_size.bit_length(), size)) for size in sizes]
        num_sizes = 1 + max((size for size, slope in zip(sizes, known, strict=True) if slope is not None), default=0)

        costs = [1.0]
        slope = next((slope for slope in known if slope is not None), INITIAL_SLOPE)
        for size, measured in zip(sizes, known[:num_sizes], strict=False):
            slope = slope if measured is None else measured
            for count in range(2 ** (size - 1), min(max_drafts + 1, 2**size)):
                costs.append(max(costs[-1], 1 + count * slope))
        return costs

    def add_baseline_step(self, batch_size: int, drafting_s: float, step_s: float) -> None:
        """Records a step that took as long as it would without speculation, apart from drafting that found nothing."""
        self._steps += 1
        self._baseline_s[batch_size].append(max(step_s, 1e-9))
        self._baseline_at[batch_size] = self._steps
        self._settle(batch_size, 0, drafting_s / self.baseline_s(batch_size))

    def add_step(self, batch_size: int, num_drafts: int, num_accepted: int, drafting_s: float, verify_s: float) -> None:
        """Records a speculative step. On a GPU it costs more than the baseline even without draft tokens."""
        self._steps += 1
        baseline_s = self.baseline_s(batch_size)
        added = verify_s / baseline_s - 1
        if num_drafts:
            size_class = batch_size.bit_length(), num_drafts.bit_length()
            self._slopes[size_class].append(max(0.0, added) / num_drafts)
            self._tried_at[size_class] = self._steps
        self._settle(batch_size, num_accepted, added + drafting_s / baseline_s)

    def start_cooldown(self) -> None:
        """Stops drafting for COOLDOWN_STEPS."""
        self._cooldown_until = self._steps + COOLDOWN_STEPS

    def _settle(self, batch_size: int, num_accepted: int, cost: float) -> None:
        """Updates the credit with what a step has saved and what it has cost."""
        earned = EXPLORATION_RATE + num_accepted / batch_size - min(cost, MAX_CHARGE)
        self._credits[batch_size.bit_length()] = min(MAX_CREDIT, self.credit(batch_size) + earned)

    def _slope(self, size_class: tuple[int, int]) -> float | None:
        """Returns what one draft token adds to a step, or None if that is unknown. A lone measurement is discounted."""
        if self._steps - self._tried_at.get(size_class, -EXPIRY_STEPS) >= EXPIRY_STEPS:
            self._slopes.pop(size_class, None)
            return None
        slopes = self._slopes[size_class]
        return median_low(slopes) if len(slopes) > 1 else 0.75 * slopes[0]
