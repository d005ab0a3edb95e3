"""How often each kind of guess has been right of late.

What guesses cost and earn, counted in plain steps: those of as many streams, without guesses.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import median, median_low

from pd.core.sampling import GREEDY_BELOW
from pd.core.sequence import Sequence
from pd.spec_decode.drafters.base import DraftNode, DraftToken

PRIOR_TRIES = 2
MEMORY = 0.99


class AcceptanceRates:
    def __init__(self) -> None:
        self._hits_and_tries: dict[Hashable, tuple[float, float]] = {}

    def of(self, sequence: Sequence, guess: DraftToken) -> float:
        hits, tries = self._hits_and_tries.get(_kind(sequence, guess), (0, 0))
        return (hits + PRIOR_TRIES * guess.prior) / (tries + PRIOR_TRIES)

    def learn(self, root: DraftNode, drawn: list[int]) -> None:
        """Also from guesses that were not verified, so a budget of zero can rise again."""
        for node, token in root.along(drawn):
            for child in (node.children or {}).values():
                assert child.draft is not None
                kind = _kind(root.sequence, child.draft)
                hits, tries = self._hits_and_tries.get(kind, (0, 0))
                self._hits_and_tries[kind] = MEMORY * hits + (child.draft.token == token), MEMORY * tries + 1


def _kind(sequence: Sequence, guess: DraftToken) -> Hashable:
    assert sequence.sampling is not None
    return guess.bucket, sequence.sampling.temperature < GREEDY_BELOW


PLAIN_EVERY = 32
"""After this many steps a plain one is measured again."""

SAMPLES = 5
LAPSE_STEPS = 256
"""A count of guesses that has not been tried for so long counts as unknown, or one slow spell would bar it for ever."""

FIRST_SLOPE = 0.02

# Guesses are made only while the purse holds something. So over time they lose at most the allowance.
EXPLORATION_RATE = 0.01
INITIAL_CREDIT = 20.0
"""For one stream. More streams have less to gain, and start with that much less."""

MAX_CREDIT = 50.0
MOST_CHARGED = 10.0
"""For one step, as the process may have been paused."""

COOLDOWN_STEPS = 1000
"""Without guesses, after a try that raised."""


class SpecBudget:
    def __init__(self) -> None:
        # By the count of streams, to within a factor of two, so a crowd does not spend what a lone stream saved.
        self._purses: dict[int, float] = {}
        self._steps = self._fined_until = 0
        self._plain_s: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._plain_at: dict[int, int] = {}

        # What each guess adds, by the counts of streams and of guesses, each to within a factor of two.
        self._slopes: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._tried_at: dict[tuple[int, int], int] = {}

    def may_guess(self, streams: int) -> bool:
        is_measured = self._steps - self._plain_at.get(streams, -PLAIN_EVERY) < PLAIN_EVERY
        return is_measured and self.purse(streams) > 0 and self._steps >= self._fined_until

    def purse(self, streams: int) -> float:
        return self._purses.get(streams.bit_length(), INITIAL_CREDIT / streams)

    def plain_s(self, streams: int) -> float:
        return median(self._plain_s[streams])

    def prices(self, streams: int, most: int) -> list[float]:
        """Of a step with no guess, with one, and so on, up to twice as many as have been tried."""
        sizes = range(1, most.bit_length() + 1)
        known = [self._slope((streams.bit_length(), size)) for size in sizes]
        reach = 1 + max((size for size, slope in zip(sizes, known, strict=True) if slope is not None), default=0)

        prices, slope = [1.0], next((slope for slope in known if slope is not None), FIRST_SLOPE)
        for size, measured in zip(sizes, known[:reach], strict=False):
            slope = slope if measured is None else measured
            for count in range(2 ** (size - 1), min(most + 1, 2**size)):
                prices.append(max(prices[-1], 1 + count * slope))
        return prices

    def add_step(self, streams: int, guesses: int, accepted: int, drafting_s: float, pass_s: float) -> None:
        self._steps += 1
        if not guesses:
            self._plain_s[streams].append(max(pass_s, 1e-9))
            self._plain_at[streams] = self._steps
        plain_s = self.plain_s(streams)

        added = pass_s / plain_s - 1 if guesses else 0.0
        if guesses:
            kind = streams.bit_length(), guesses.bit_length()
            self._slopes[kind].append(max(0.0, added) / guesses)
            self._tried_at[kind] = self._steps
        earned = EXPLORATION_RATE + accepted / streams - min(added + drafting_s / plain_s, MOST_CHARGED)
        self._purses[streams.bit_length()] = min(MAX_CREDIT, self.purse(streams) + earned)

    def fine(self) -> None:
        self._fined_until = self._steps + COOLDOWN_STEPS

    def _slope(self, kind: tuple[int, int]) -> float | None:
        """One measurement alone is taken lightly."""
        if self._steps - self._tried_at.get(kind, -LAPSE_STEPS) >= LAPSE_STEPS:
            self._slopes.pop(kind, None)
            return None
        slopes = self._slopes[kind]
        return median_low(slopes) if len(slopes) > 1 else 0.75 * slopes[0]
