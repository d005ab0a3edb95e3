"""Manages recurrent state, which some layers of hybrid models keep for a whole sequence instead of for each token.

A step reads a sequence's state from one slot and writes it to another. So a failed step can run again, and a state at a
page boundary becomes a snapshot without a copy. A snapshot is cached under the hash of the page that it follows. A
cached prefix can be reused only up to a snapshot.

The prefill formula of a recurrent layer takes a page of tokens at once. So a chunk that ends before its sequence's
`prefill_end` must end at a page boundary.
"""

from pd.core.page_pool import PagePool
from pd.core.sequence import NO_STATE, Sequence

SNAPSHOT_INTERVAL_TOKENS = 1024
SLOTS_PER_SEQUENCE = 2
"""A step reads one slot and writes the other."""


class StateCache:
    """The scheduler's interface to recurrent state.

    This base class serves models that have no such state, and so can resume after any cached page.
    """

    min_chunk_tokens = 1
    """A step's budget of prompt tokens must be at least this, or it could not hold a chunk."""

    def has_room(self) -> bool:
        """Returns whether one more sequence can be allocated."""
        return True

    def has_spare(self, count: int) -> bool:
        """Returns whether `count` slots are available, as for a step that overlaps the one in flight."""
        return True

    def reserve_draft_slots(self, count: int) -> list[int] | None:
        """Takes up to `count` slots for one step's draft tokens. Returns None if the model needs none."""
        return None

    def release_slots(self, *slots: int) -> None:
        """Gives slots back."""

    def resumable_prefix(self, hashes: list[bytes]) -> list[bytes]:
        """Returns the longest prefix of these page hashes after which computation can resume."""
        return hashes

    def skippable_prefix(self, sequence: Sequence, hashes: list[bytes]) -> list[bytes]:
        """Returns the longest prefix of these page hashes that a KV transfer could leave out."""
        return hashes

    def resume(self, sequence: Sequence, shared_end: int) -> None:
        """Gives its snapshot to a sequence that was just allocated on the pages of `resumable_prefix`.

        `shared_end` is how many of its tokens had cached pages, which may reach beyond the snapshot.
        """

    def allocate_for_transfer(self, sequence: Sequence) -> None:
        """Gives a slot to a sequence whose state will arrive from a prefill node."""

    def chunk_end(self, sequence: Sequence, start: int, limit: int) -> int:
        """Returns where a prefill chunk that may reach `limit` has to end. That is `start` if no chunk fits."""
        return limit

    def begin_step(self, sequence: Sequence) -> tuple[int, int]:
        """Takes the slot that a chunk will write. Returns the slot that the chunk reads, and that one."""
        return NO_STATE, NO_STATE

    def advance(self, sequence: Sequence) -> None:
        """Makes the state that a successful step wrote the sequence's current one."""

    def cache_snapshot(self, sequence: Sequence) -> None:
        """Caches the sequence's current state as a snapshot, if its computed tokens end at a page boundary."""

    def release(self, sequence: Sequence) -> None:
        """Frees the slots of a sequence that is losing its pages."""


class RecurrentStateCache(StateCache):
    """Keeps states in a pool of slots, whose prefix cache holds the snapshots.

    A sequence leaves a lasting snapshot every SNAPSHOT_INTERVAL_TOKENS, at its prompt's last page boundary, and where
    it diverges from a cached prompt. It also keeps one rolling snapshot, at the latest page boundary where a step
    ended.
    """

    def __init__(self, slots: int, pages: PagePool) -> None:
        self.slots = PagePool(slots, pages.page_tokens)
        self.min_chunk_tokens = pages.page_tokens
        self._pages = pages
        self._page_tokens = pages.page_tokens
        self._snapshot_positions: dict[Sequence, tuple[int, ...]] = {}  # the lasting ones, for each sequence
        self._rolling_snapshot: dict[Sequence, bytes] = {}  # its hash; the next snapshot replaces it

    def has_room(self) -> bool:
        return SLOTS_PER_SEQUENCE * (len(self._snapshot_positions) + 1) <= self.slots.total and self.has_spare(1)

    def has_spare(self, count: int) -> bool:
        return count <= self.slots.available

    def reserve_draft_slots(self, count: int) -> list[int]:
        return [self.slots.allocate() for _ in range(min(count, self.slots.available))]

    def resumable_prefix(self, hashes: list[bytes]) -> list[bytes]:
        counts = range(len(self._pages.lookup(hashes)), 0, -1)
        return hashes[: next((count for count in counts if hashes[count - 1] in self.slots.cached), 0)]

    def skippable_prefix(self, sequence: Sequence, hashes: list[bytes]) -> list[bytes]:
        """Leaves at least one token to transfer, because the state travels with the last span of tokens."""
        return hashes[: (sequence.num_reusable_tokens - 1) // self._page_tokens]

    def resume(self, sequence: Sequence, shared_end: int) -> None:
        # A snapshot at the prompt's end serves the chat's next turn. One at `shared_end` serves later prompts that
        # diverge from the cached prompt at the same place.
        self._snapshot_positions[sequence] = (self._page_start(sequence.prefill_end), shared_end)
        if sequence.num_hashed_pages:
            acquired = self.slots.acquire([sequence.page_hashes[sequence.num_hashed_pages - 1]], 1)
            assert acquired is not None
            [sequence.state_slot], _ = acquired

    def allocate_for_transfer(self, sequence: Sequence) -> None:
        self._snapshot_positions[sequence] = ()
        sequence.state_slot = self.slots.allocate()

    def chunk_end(self, sequence: Sequence, start: int, limit: int) -> int:
        regular = (start // SNAPSHOT_INTERVAL_TOKENS + 1) * SNAPSHOT_INTERVAL_TOKENS
        end = min(limit, regular, *(stop for stop in self._snapshot_positions[sequence] if stop > start))
        return self._page_start(end) if end < sequence.prefill_end else end

    def begin_step(self, sequence: Sequence) -> tuple[int, int]:
        read_slot = sequence.next_state_slots[-1] if sequence.next_state_slots else sequence.state_slot
        write_slot = self.slots.allocate()
        sequence.next_state_slots.append(write_slot)
        return read_slot, write_slot

    def advance(self, sequence: Sequence) -> None:
        self.release_slots(sequence.state_slot)
        sequence.state_slot = sequence.next_state_slots.pop(0)

    def cache_snapshot(self, sequence: Sequence) -> None:
        pages, rest = divmod(sequence.num_computed_tokens, self._page_tokens)
        if rest or not pages:
            return
        page_hash = sequence.page_hashes[pages - 1]
        if page_hash in self.slots.cached:
            return
        if sequence in self._rolling_snapshot:
            self.slots.uncache(self._rolling_snapshot.pop(sequence))
        self.slots.cache_page(sequence.state_slot, page_hash)
        position = sequence.num_computed_tokens
        is_lasting = position % SNAPSHOT_INTERVAL_TOKENS == 0 or position in self._snapshot_positions[sequence]
        if not is_lasting:
            self._rolling_snapshot[sequence] = page_hash

    def release(self, sequence: Sequence) -> None:
        del self._snapshot_positions[sequence]
        self._rolling_snapshot.pop(sequence, None)
        self.release_slots(sequence.state_slot, *sequence.next_state_slots)
        sequence.state_slot = NO_STATE
        sequence.next_state_slots = []

    def release_slots(self, *slots: int) -> None:
        self.slots.release([slot for slot in slots if slot != NO_STATE])

    def _page_start(self, position: int) -> int:
        return position - position % self._page_tokens
