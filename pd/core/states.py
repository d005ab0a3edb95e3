"""Recurrent state: what some layers keep for a whole sequence, and not for each token.

A step reads a sequence's state from one slot and writes it to another. So a step that failed can run again, and a
state at a page border becomes a checkpoint without a copy. Computing can resume only where there is one.
"""

from pd.core.pool import PagePool
from pd.core.sequence import NO_STATE, Sequence

CHECKPOINT_TOKENS = 1024
SLOTS_PER_SEQUENCE = 2


class States:
    """For a model that has none, and can resume from any cached page."""

    def has_room(self) -> bool:
        """For one more sequence."""
        return True

    def has_spare(self, count: int) -> bool:
        """For a step beside the one in flight."""
        return True

    def lend(self, count: int) -> list[int] | None:
        """Up to so many slots, for one step's guesses. None: they need none."""
        return None

    def give_back(self, *slots: int) -> None:
        """Slots that were lent."""

    def resumable(self, keys: list[bytes]) -> list[bytes]:
        """The longest start of these pages that computing can go on from."""
        return keys

    def unsent(self, sequence: Sequence, keys: list[bytes]) -> list[bytes]:
        """The longest start of these pages that a transfer could leave out."""
        return keys

    def resume(self, sequence: Sequence, shared_end: int) -> None:
        """For a sequence that was just placed on `resumable` pages. Before that, pages were cached to `shared_end`."""

    def expect(self, sequence: Sequence) -> None:
        """For one whose state will be sent."""

    def begin(self, sequence: Sequence, start: int, end: int) -> int:
        """Prepares a step, and says where it must end at the latest."""
        return end

    def advance(self, sequence: Sequence) -> None:
        """The step has succeeded."""

    def publish(self, sequence: Sequence) -> None:
        """The state is that after the computed tokens."""

    def release(self, sequence: Sequence) -> None:
        """For a sequence that has pages."""


class RecurrentStates(States):
    def __init__(self, slots: int, pages: PagePool) -> None:
        self.slots = PagePool(slots, pages.page_tokens)
        self._pages = pages
        self._size = pages.page_tokens
        self._stops: dict[Sequence, tuple[int, ...]] = {}  # where each placed sequence leaves a lasting checkpoint
        self._latest: dict[Sequence, bytes] = {}  # its other one, which the next replaces

    def has_room(self) -> bool:
        return SLOTS_PER_SEQUENCE * (len(self._stops) + 1) <= self.slots.total and self.has_spare(1)

    def has_spare(self, count: int) -> bool:
        return count <= self.slots.available

    def lend(self, count: int) -> list[int]:
        return [self.slots.allocate() for _ in range(min(count, self.slots.available))]

    def resumable(self, keys: list[bytes]) -> list[bytes]:
        counts = range(len(self._pages.look_up(keys)), 0, -1)
        return keys[: next((count for count in counts if keys[count - 1] in self.slots.cached), 0)]

    def unsent(self, sequence: Sequence, keys: list[bytes]) -> list[bytes]:
        """The state travels with the last span, which needs a token."""
        return keys[: (sequence.reusable - 1) // self._size]

    def resume(self, sequence: Sequence, shared_end: int) -> None:
        # The prompt's end serves the next turn. Where it leaves a cached prompt, a third may leave too.
        prompt_end = min(sequence.prompt_length, len(sequence.tokens) - (sequence.sampling is not None))
        self._stops[sequence] = (prompt_end - prompt_end % self._size, shared_end)
        if sequence.published:
            acquired = self.slots.acquire([sequence.keys[sequence.published - 1]], 1)
            assert acquired is not None
            [sequence.state], _ = acquired

    def expect(self, sequence: Sequence) -> None:
        self._stops[sequence] = ()
        sequence.state = self.slots.allocate()

    def begin(self, sequence: Sequence, start: int, end: int) -> int:
        sequence.next_states.append(self.slots.allocate())
        regular = (start // CHECKPOINT_TOKENS + 1) * CHECKPOINT_TOKENS
        return min(end, regular, *(stop for stop in self._stops[sequence] if stop > start))

    def advance(self, sequence: Sequence) -> None:
        self.give_back(sequence.state)
        sequence.state = sequence.next_states.pop(0)

    def publish(self, sequence: Sequence) -> None:
        pages, rest = divmod(sequence.computed, self._size)
        if rest or not pages or (key := sequence.keys[pages - 1]) in self.slots.cached:
            return
        if sequence in self._latest:
            self.slots.withdraw(self._latest.pop(sequence))
        self.slots.publish(sequence.state, key)
        if sequence.computed % CHECKPOINT_TOKENS and sequence.computed not in self._stops[sequence]:
            self._latest[sequence] = key

    def release(self, sequence: Sequence) -> None:
        del self._stops[sequence]
        self._latest.pop(sequence, None)
        self.give_back(sequence.state, *sequence.next_states)
        sequence.state, sequence.next_states = NO_STATE, []

    def give_back(self, *slots: int) -> None:
        self.slots.release([slot for slot in slots if slot != NO_STATE])
