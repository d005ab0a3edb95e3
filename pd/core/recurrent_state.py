"""Recurrent state: what some layers keep for a whole sequence, and not for each token.

A step reads a sequence's state from one slot and writes it to another. So a step that failed can run again, and a
state at a page border becomes a checkpoint without a copy. Computing can resume only where there is one.
"""

from pd.core.page_pool import PagePool
from pd.core.sequence import NO_STATE, Sequence

SNAPSHOT_INTERVAL_TOKENS = 1024
SLOTS_PER_SEQUENCE = 2


class StateCache:
    """For a model that has none, and can resume from any cached page."""

    def has_room(self) -> bool:
        """For one more sequence."""
        return True

    def has_spare(self, count: int) -> bool:
        """For a step beside the one in flight."""
        return True

    def reserve_draft_slots(self, count: int) -> list[int] | None:
        """Up to so many slots, for one step's guesses. None: they need none."""
        return None

    def release_slots(self, *slots: int) -> None:
        """Slots that were lent."""

    def resumable_prefix(self, keys: list[bytes]) -> list[bytes]:
        """The longest start of these pages that computing can go on from."""
        return keys

    def skippable_prefix(self, sequence: Sequence, keys: list[bytes]) -> list[bytes]:
        """The longest start of these pages that a transfer could leave out."""
        return keys

    def resume(self, sequence: Sequence, shared_end: int) -> None:
        """For a sequence that was just placed on `resumable` pages. Before that, pages were cached to `shared_end`."""

    def allocate_for_transfer(self, sequence: Sequence) -> None:
        """For one whose state will be sent."""

    def begin_step(self, sequence: Sequence, start: int, end: int) -> int:
        """Prepares a step, and says where it must end at the latest."""
        return end

    def advance(self, sequence: Sequence) -> None:
        """The step has succeeded."""

    def cache_snapshot(self, sequence: Sequence) -> None:
        """The state is that after the computed tokens."""

    def release(self, sequence: Sequence) -> None:
        """For a sequence that has pages."""


class RecurrentStateCache(StateCache):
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

    def reserve_draft_slots(self, count: int) -> list[int]:
        return [self.slots.allocate() for _ in range(min(count, self.slots.available))]

    def resumable_prefix(self, keys: list[bytes]) -> list[bytes]:
        counts = range(len(self._pages.lookup(keys)), 0, -1)
        return keys[: next((count for count in counts if keys[count - 1] in self.slots.cached), 0)]

    def skippable_prefix(self, sequence: Sequence, keys: list[bytes]) -> list[bytes]:
        """The state travels with the last span, which needs a token."""
        return keys[: (sequence.num_reusable_tokens - 1) // self._size]

    def resume(self, sequence: Sequence, shared_end: int) -> None:
        # The prompt's end serves the next turn. Where it leaves a cached prompt, a third may leave too.
        prompt_end = min(sequence.prompt_length, len(sequence.tokens) - (sequence.sampling is not None))
        self._stops[sequence] = (prompt_end - prompt_end % self._size, shared_end)
        if sequence.num_hashed_pages:
            acquired = self.slots.acquire([sequence.page_hashes[sequence.num_hashed_pages - 1]], 1)
            assert acquired is not None
            [sequence.state_slot], _ = acquired

    def allocate_for_transfer(self, sequence: Sequence) -> None:
        self._stops[sequence] = ()
        sequence.state_slot = self.slots.allocate()

    def begin_step(self, sequence: Sequence, start: int, end: int) -> int:
        sequence.next_state_slots.append(self.slots.allocate())
        regular = (start // SNAPSHOT_INTERVAL_TOKENS + 1) * SNAPSHOT_INTERVAL_TOKENS
        return min(end, regular, *(stop for stop in self._stops[sequence] if stop > start))

    def advance(self, sequence: Sequence) -> None:
        self.release_slots(sequence.state_slot)
        sequence.state_slot = sequence.next_state_slots.pop(0)

    def cache_snapshot(self, sequence: Sequence) -> None:
        pages, rest = divmod(sequence.num_computed_tokens, self._size)
        if rest or not pages or (key := sequence.page_hashes[pages - 1]) in self.slots.cached:
            return
        if sequence in self._latest:
            self.slots.uncache(self._latest.pop(sequence))
        self.slots.cache_page(sequence.state_slot, key)
        if (
            sequence.num_computed_tokens % SNAPSHOT_INTERVAL_TOKENS
            and sequence.num_computed_tokens not in self._stops[sequence]
        ):
            self._latest[sequence] = key

    def release(self, sequence: Sequence) -> None:
        del self._stops[sequence]
        self._latest.pop(sequence, None)
        self.release_slots(sequence.state_slot, *sequence.next_state_slots)
        sequence.state_slot, sequence.next_state_slots = NO_STATE, []

    def release_slots(self, *slots: int) -> None:
        self.slots.release([slot for slot in slots if slot != NO_STATE])
