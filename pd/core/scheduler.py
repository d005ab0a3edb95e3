"""Decides which tokens each step computes, and which sequences hold pages.

There are no phases: a sequence has tokens, and some are not computed yet. Sequences rank by age. When pages
run out a sequence may take them from a younger one, so the oldest always advances. Prompts are read shortest first.
A paused sequence keeps its rank and its pages, and is computed up to its last token but one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pd.core.page_pool import PagePool, hash_pages, pages_for
from pd.core.recurrent_state import StateCache
from pd.core.sequence import Sequence

MAX_STARVED_STEPS = 15
"""Once this many steps in a row have read only younger prompts, the oldest goes first."""


@dataclass(frozen=True)
class TokenBudget:
    chunk_tokens: int
    """Prompt tokens in a step."""

    shared_chunk_tokens: int
    """Prompt tokens in a step that running streams wait for."""


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int
    state_slots: tuple[int, int]  # the slots that recurrent state is read from and written to

    @property
    def samples(self) -> bool:
        return self.sequence.sampling is not None and self.end >= len(self.sequence.tokens)

    @property
    def has_placeholder_token(self) -> bool:
        """Whether its token has yet to be drawn, or never will be."""
        return self.end > len(self.sequence.tokens)


class KVLoader:
    """What a sequence passes on its way to pages. This one stands open."""

    def num_external_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens may not need computing, once pages from outside the pool are back."""
        return 0

    def is_loading(self, sequence: Sequence) -> bool:
        """Asked when its turn has come. A gate that holds a sequence back places it later."""
        return False

    def cancel(self, sequence: Sequence) -> None:
        """It is about to be placed, or has been aborted."""


class Scheduler:
    def __init__(self, pool: PagePool, budget: TokenBudget, states: StateCache | None = None) -> None:
        self.pool = pool
        self.states = states or StateCache()
        self.kv_loader = KVLoader()
        self.preemptions = 0
        self.tokens_cached = 0
        self._budget = budget
        self._sequences: dict[Sequence, None] = {}  # oldest first
        self._in_flight: list[set[Sequence]] = []  # one step, and perhaps the next
        self._abandoned: dict[Sequence, None] = {}
        self._passed_over = 0

    @property
    def num_waiting(self) -> int:
        """How many submitted sequences have no pages."""
        return sum(not sequence.pages for sequence in self._sequences)

    @property
    def num_runnable(self) -> int:
        return sum(sequence.num_uncomputed_tokens > 0 and not sequence.is_paused for sequence in self._sequences)

    @property
    def num_decoding(self) -> int:
        return sum(sequence.sampling is not None for sequence in self._sequences)

    @property
    def num_backlog_tokens(self) -> int:
        """How many tokens of prompts are still to be read."""
        return sum(map(self._unread, self._prompts()))

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens need not be computed here."""
        return (
            len(self.pool.lookup(self.states.resumable_prefix(self.reusable_hashes(sequence)))) * self.pool.page_tokens
        )

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        size, reusable = self.pool.page_tokens, sequence.num_reusable_tokens
        return hash_pages(sequence.page_hashes, sequence.tokens, reusable, size, sequence.salt)[: reusable // size]

    def pages_needed_for(self, steps: int) -> int:
        """How many more pages the submitted sequences may take in this many steps."""
        lengths = (
            (each, min(len(each.tokens) + steps, each.max_length) - each.num_dropped_tokens) for each in self._sequences
        )
        return sum(max(0, pages_for(length, self.pool.page_tokens) - len(each.pages)) for each, length in lengths)

    def allocate(self, sequence: Sequence, spare_pages: int = 0, *, for_transfer: bool = False) -> bool:
        """Pins the cached prefix, and takes pages for the other tokens. False if they and the spare do not fit."""
        self.kv_loader.cancel(sequence)
        size, states, keys = self.pool.page_tokens, self.states, self.reusable_hashes(sequence)
        shared_end = len(self.pool.lookup(keys)) * size
        keys = states.skippable_prefix(sequence, keys) if for_transfer else states.resumable_prefix(keys)
        acquired = (
            self.pool.acquire(keys, pages_for(len(sequence.tokens), size), spare_pages) if states.has_room() else None
        )
        if acquired is None:
            return False

        sequence.pages, sequence.num_hashed_pages = acquired
        sequence.num_computed_tokens = sequence.num_hashed_pages * size
        if for_transfer:
            states.allocate_for_transfer(sequence)
        else:
            states.resume(sequence, shared_end)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.tokens_cached += sequence.num_computed_tokens
        return True

    def submit(self, sequence: Sequence) -> None:
        """Lets a sequence run. One that has no pages is placed when its turn comes."""
        self._sequences[sequence] = None
        self._publish(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Gives back a sequence's pages, as soon as no step can touch them."""
        self._sequences.pop(sequence, None)
        self.kv_loader.cancel(sequence)
        if self._is_in_flight(sequence):
            self._abandoned[sequence] = None
        else:
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        assert not self._in_flight
        streams = [sequence for sequence in self._sequences if self._is_stream(sequence) and not sequence.is_paused]
        victims = reversed(self._sequences)
        chunks = [
            self._chunk(stream, stream.num_computed_tokens, 1)
            for stream in streams
            if stream.pages and self._grow(stream, victims)
        ]

        budget = self._budget
        chunks += self._read_prompts(
            min(budget.shared_chunk_tokens, budget.chunk_tokens) if chunks else budget.chunk_tokens
        )
        return self._fly(chunks)

    def schedule_ahead(self) -> list[Chunk]:
        """The streams' next step, before the tokens of the one in flight are known.

        There is none while a prompt waits or pages are short: only `schedule` reads prompts and preempts.
        """
        [flying] = self._in_flight
        streams = [each for each in self._sequences if self._is_stream(each) and not each.is_paused]
        starts = {stream: stream.num_computed_tokens + (stream in flying) for stream in streams}
        starts = {stream: start for stream, start in starts.items() if start + 1 < stream.max_length}
        full = [stream for stream, start in starts.items() if start == len(stream.pages) * self.pool.page_tokens]
        if self._prompts() or len(full) > self.pool.available or not self.states.has_spare(len(starts)):
            return []

        for stream in full:
            stream.pages.append(self.pool.allocate())
        return self._fly([self._chunk(stream, start, 1) for stream, start in starts.items()])

    def commit(self, computed: list[Chunk]) -> set[Sequence]:
        """Ends the oldest step in flight. Returns the sequences that were aborted meanwhile.

        A chunk of that step which is not among the computed is discarded, and will be scheduled again.
        """
        for chunk in computed:
            self.advance(chunk.sequence, chunk.end)

        for sequence in self._in_flight.pop(0):
            if sequence.next_state_slots and not self._is_in_flight(sequence):
                self.states.release_slots(*sequence.next_state_slots)
                sequence.next_state_slots = []
        abandoned = list(self._abandoned)
        for sequence in abandoned:
            if not self._is_in_flight(sequence):
                del self._abandoned[sequence]
                self._release(sequence)
        return set(abandoned)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Its pages now hold its tokens up to `end`, and its next slot their state."""
        sequence.num_computed_tokens = end
        self.states.advance(sequence)
        self._publish(sequence)

    def _fly(self, chunks: list[Chunk]) -> list[Chunk]:
        if chunks:
            self._in_flight.append({chunk.sequence for chunk in chunks})
        return chunks

    def _is_in_flight(self, sequence: Sequence) -> bool:
        return any(sequence in step for step in self._in_flight)

    def _prompts(self) -> list[Sequence]:
        return [
            each
            for each in self._sequences
            if each.num_uncomputed_tokens and not (each.pages and self._is_stream(each))
        ]

    def _unread(self, sequence: Sequence) -> int:
        if sequence.pages:
            return sequence.num_uncomputed_tokens
        return sequence.num_uncomputed_tokens - max(
            self.cached_tokens(sequence), self.kv_loader.num_external_tokens(sequence)
        )

    def _read_prompts(self, left: int) -> list[Chunk]:
        prompts = self._prompts()
        overdue = prompts[0] if prompts and self._passed_over >= MAX_STARVED_STEPS else None
        # While a preempted or an overdue sequence waits for pages no other gets any, or a long one would starve.
        owed = (each for each in prompts if not each.pages and (each.num_cached_tokens is not None or each is overdue))
        first_owed = next(owed, None)

        # A prompt that is about to compute the next page of one without pages takes its turn, so both share it.
        readers = {key: each for each in prompts if each.pages and (key := self._next_key(each))}
        chunks: dict[Sequence, Chunk] = {}
        for due in sorted(prompts, key=lambda each: (each is not overdue, self._unread(each))):
            # A prompt that ends in this step is not kept waiting for a part of another.
            if chunks and self._unread(due) > left:
                break
            key = self._next_key(due)
            sequence = readers.get(key, due) if key and not due.pages else due
            if not sequence.pages:
                if first_owed not in (None, sequence):
                    continue
                is_held = self.kv_loader.is_loading(sequence)
                if is_held and key:
                    readers[key] = sequence
                if is_held or not self.allocate(sequence):
                    continue
            if sequence is first_owed:
                first_owed = next(owed, None)
            runnable = sequence.num_uncomputed_tokens - 1 if sequence.is_paused else sequence.num_uncomputed_tokens
            if sequence not in chunks and (count := min(left, runnable)):
                chunks[sequence] = self._chunk(sequence, sequence.num_computed_tokens, count)
                left -= chunks[sequence].end - sequence.num_computed_tokens
                if key:
                    readers[key] = sequence

        passes_over = bool(prompts) and prompts[0] not in chunks
        self._passed_over = self._passed_over + bool(chunks) if passes_over else 0
        return list(chunks.values())

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """Of the first whole page that it would compute."""
        keys = self.reusable_hashes(sequence)
        page = sequence.num_hashed_pages if sequence.pages else len(self.pool.lookup(keys))
        return keys[page] if page < len(keys) else None

    @staticmethod
    def _is_stream(sequence: Sequence) -> bool:
        return sequence.sampling is not None and sequence.num_uncomputed_tokens == 1

    def _chunk(self, sequence: Sequence, start: int, count: int) -> Chunk:
        end = self.states.begin_step(sequence, start, start + count)
        *_, old, new = sequence.state_slot, sequence.state_slot, *sequence.next_state_slots
        return Chunk(sequence, start, end, (old, new))

    def _grow(self, sequence: Sequence, youngest_first: Iterator[Sequence]) -> bool:
        """Makes room for the sequence's newest token. False: it must sit this step out."""
        if len(sequence.tokens) - sequence.num_dropped_tokens <= len(sequence.pages) * self.pool.page_tokens:
            return True

        while self.pool.available == 0:
            youngest = next((other for other in youngest_first if other.pages), sequence)
            if youngest is sequence:
                return False
            self._release(youngest)
            self.preemptions += 1
        sequence.pages.append(self.pool.allocate())
        return True

    def _publish(self, sequence: Sequence) -> None:
        if sequence.num_dropped_tokens:  # What it computes is not what its tokens alone would give.
            return
        size = self.pool.page_tokens
        hash_pages(sequence.page_hashes, sequence.tokens, sequence.num_computed_tokens, size, sequence.salt)
        for index in range(sequence.num_hashed_pages, sequence.num_computed_tokens // size):
            self.pool.cache_page(sequence.pages[index], sequence.page_hashes[index])
        sequence.num_hashed_pages = sequence.num_computed_tokens // size
        self.states.cache_snapshot(sequence)

    def _release(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.states.release(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.num_computed_tokens = sequence.num_hashed_pages = sequence.num_dropped_tokens = 0
