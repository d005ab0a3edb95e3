"""Decides which tokens each step computes, and which sequences hold pages.

There are no phases: a sequence has tokens, and some are not computed yet. Sequences rank by age. When pages
run out a sequence may take them from a younger one, so the oldest always advances. Prompts are read shortest first.
A paused sequence keeps its rank and its pages, and is computed up to its last token but one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pd.core.pool import PagePool, pages_for
from pd.core.prefix import extend_keys
from pd.core.sequence import Sequence
from pd.core.states import States

MAX_PASSED_OVER = 15
"""Once this many steps in a row have read only younger prompts, the oldest goes first."""


@dataclass(frozen=True)
class Budget:
    chunk_tokens: int
    """Prompt tokens in a step."""

    shared_chunk_tokens: int
    """Prompt tokens in a step that running streams wait for."""


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int
    states: tuple[int, int]  # the slots that recurrent state is read from and written to

    @property
    def samples(self) -> bool:
        return self.sequence.sampling is not None and self.end >= len(self.sequence.tokens)

    @property
    def is_blind(self) -> bool:
        """Whether its token has yet to be drawn, or never will be."""
        return self.end > len(self.sequence.tokens)


class Gate:
    """What a sequence passes on its way to pages. This one stands open."""

    def kept_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens may not need computing, once pages from outside the pool are back."""
        return 0

    def holds_back(self, sequence: Sequence) -> bool:
        """Asked when its turn has come. A gate that holds a sequence back places it later."""
        return False

    def let_go(self, sequence: Sequence) -> None:
        """It is about to be placed, or has been aborted."""


class Scheduler:
    def __init__(self, pool: PagePool, budget: Budget, states: States | None = None) -> None:
        self.pool = pool
        self.states = states or States()
        self.gate = Gate()
        self.preemptions = 0
        self.tokens_cached = 0
        self._budget = budget
        self._sequences: dict[Sequence, None] = {}  # oldest first
        self._in_flight: list[set[Sequence]] = []  # one step, and perhaps the next
        self._abandoned: dict[Sequence, None] = {}
        self._passed_over = 0

    @property
    def waiting(self) -> int:
        """How many submitted sequences have no pages."""
        return sum(not sequence.pages for sequence in self._sequences)

    @property
    def unfinished(self) -> int:
        return sum(sequence.uncomputed > 0 and not sequence.is_paused for sequence in self._sequences)

    @property
    def sampling(self) -> int:
        return sum(sequence.sampling is not None for sequence in self._sequences)

    @property
    def backlog(self) -> int:
        """How many tokens of prompts are still to be read."""
        return sum(map(self._unread, self._prompts()))

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens need not be computed here."""
        return len(self.pool.look_up(self.states.resumable(self.reusable_keys(sequence)))) * self.pool.page_tokens

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        size, reusable = self.pool.page_tokens, sequence.reusable
        return extend_keys(sequence.keys, sequence.tokens, reusable, size, sequence.salt)[: reusable // size]

    def growth(self, steps: int) -> int:
        """How many more pages the submitted sequences may take in this many steps."""
        lengths = ((each, min(len(each.tokens) + steps, each.longest) - each.skipped) for each in self._sequences)
        return sum(max(0, pages_for(length, self.pool.page_tokens) - len(each.pages)) for each, length in lengths)

    def place(self, sequence: Sequence, spare_pages: int = 0, *, to_receive: bool = False) -> bool:
        """Pins the cached prefix, and takes pages for the other tokens. False if they and the spare do not fit."""
        self.gate.let_go(sequence)
        size, states, keys = self.pool.page_tokens, self.states, self.reusable_keys(sequence)
        shared_end = len(self.pool.look_up(keys)) * size
        keys = states.unsent(sequence, keys) if to_receive else states.resumable(keys)
        acquired = (
            self.pool.acquire(keys, pages_for(len(sequence.tokens), size), spare_pages) if states.has_room() else None
        )
        if acquired is None:
            return False

        sequence.pages, sequence.published = acquired
        sequence.computed = sequence.published * size
        if to_receive:
            states.expect(sequence)
        else:
            states.resume(sequence, shared_end)
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.tokens_cached += sequence.computed
        return True

    def submit(self, sequence: Sequence) -> None:
        """Lets a sequence run. One that has no pages is placed when its turn comes."""
        self._sequences[sequence] = None
        self._publish(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Gives back a sequence's pages, as soon as no step can touch them."""
        self._sequences.pop(sequence, None)
        self.gate.let_go(sequence)
        if self._is_in_flight(sequence):
            self._abandoned[sequence] = None
        else:
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        assert not self._in_flight
        streams = [sequence for sequence in self._sequences if self._is_stream(sequence) and not sequence.is_paused]
        victims = reversed(self._sequences)
        chunks = [
            self._chunk(stream, stream.computed, 1)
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
        starts = {stream: stream.computed + (stream in flying) for stream in streams}
        starts = {stream: start for stream, start in starts.items() if start + 1 < stream.longest}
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
            if sequence.next_states and not self._is_in_flight(sequence):
                self.states.give_back(*sequence.next_states)
                sequence.next_states = []
        abandoned = list(self._abandoned)
        for sequence in abandoned:
            if not self._is_in_flight(sequence):
                del self._abandoned[sequence]
                self._release(sequence)
        return set(abandoned)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Its pages now hold its tokens up to `end`, and its next slot their state."""
        sequence.computed = end
        self.states.advance(sequence)
        self._publish(sequence)

    def _fly(self, chunks: list[Chunk]) -> list[Chunk]:
        if chunks:
            self._in_flight.append({chunk.sequence for chunk in chunks})
        return chunks

    def _is_in_flight(self, sequence: Sequence) -> bool:
        return any(sequence in step for step in self._in_flight)

    def _prompts(self) -> list[Sequence]:
        return [each for each in self._sequences if each.uncomputed and not (each.pages and self._is_stream(each))]

    def _unread(self, sequence: Sequence) -> int:
        if sequence.pages:
            return sequence.uncomputed
        return sequence.uncomputed - max(self.cached_tokens(sequence), self.gate.kept_tokens(sequence))

    def _read_prompts(self, left: int) -> list[Chunk]:
        prompts = self._prompts()
        overdue = prompts[0] if prompts and self._passed_over >= MAX_PASSED_OVER else None
        # While a preempted or an overdue sequence waits for pages no other gets any, or a long one would starve.
        owed = (each for each in prompts if not each.pages and (each.cached is not None or each is overdue))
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
                is_held = self.gate.holds_back(sequence)
                if is_held and key:
                    readers[key] = sequence
                if is_held or not self.place(sequence):
                    continue
            if sequence is first_owed:
                first_owed = next(owed, None)
            runnable = sequence.uncomputed - 1 if sequence.is_paused else sequence.uncomputed
            if sequence not in chunks and (count := min(left, runnable)):
                chunks[sequence] = self._chunk(sequence, sequence.computed, count)
                left -= chunks[sequence].end - sequence.computed
                if key:
                    readers[key] = sequence

        passes_over = bool(prompts) and prompts[0] not in chunks
        self._passed_over = self._passed_over + bool(chunks) if passes_over else 0
        return list(chunks.values())

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """Of the first whole page that it would compute."""
        keys = self.reusable_keys(sequence)
        page = sequence.published if sequence.pages else len(self.pool.look_up(keys))
        return keys[page] if page < len(keys) else None

    @staticmethod
    def _is_stream(sequence: Sequence) -> bool:
        return sequence.sampling is not None and sequence.uncomputed == 1

    def _chunk(self, sequence: Sequence, start: int, count: int) -> Chunk:
        end = self.states.begin(sequence, start, start + count)
        *_, old, new = sequence.state, sequence.state, *sequence.next_states
        return Chunk(sequence, start, end, (old, new))

    def _grow(self, sequence: Sequence, youngest_first: Iterator[Sequence]) -> bool:
        """Makes room for the sequence's newest token. False: it must sit this step out."""
        if len(sequence.tokens) - sequence.skipped <= len(sequence.pages) * self.pool.page_tokens:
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
        if sequence.skipped:  # What it computes is not what its tokens alone would give.
            return
        size = self.pool.page_tokens
        extend_keys(sequence.keys, sequence.tokens, sequence.computed, size, sequence.salt)
        for index in range(sequence.published, sequence.computed // size):
            self.pool.publish(sequence.pages[index], sequence.keys[index])
        sequence.published = sequence.computed // size
        self.states.publish(sequence)

    def _release(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.states.release(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = sequence.published = sequence.skipped = 0
