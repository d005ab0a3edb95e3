"""The scheduler: continuous batching with chunked prefill, prefix caching and preemption.

There are no prefill and decode phases. A sequence has tokens, and some of them are not computed yet. With just its
last token left to compute, it decodes. With more, it prefills. Each call of `schedule` builds a new batch:

1. Every decoding sequence gets one token, oldest first. If that needs a page and the pool is full, the youngest
   sequence that has pages is preempted: it loses its pages, and is later prefilled again. So the oldest always
   advances.
2. Prefills share a budget of prompt tokens, shortest remaining prompt first, and a long prompt is cut into chunks. The
   budget is smaller if the step also decodes, which bounds the inter-token latency. A sequence gets pages for all its
   tokens when its first chunk is scheduled, and its cached prefix is not computed.
3. Against starvation, the oldest prompt goes first once it has been passed over MAX_STARVED_STEPS times. While it or a
   preempted sequence waits for pages, no other waiting sequence gets any. Decoding sequences still do.

With overlap scheduling, `schedule` is called while a step still runs. It then continues each sequence from the end of
its chunk in that step, with a placeholder for a token that is yet to be sampled. `commit` ends the oldest step in
flight. Pages are freed only when no step in flight can touch them.

A sequence is paused while its grammar mask is late. It keeps its age and its pages, but its last token is not computed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pd.core.page_pool import PagePool, hash_pages, pages_for
from pd.core.recurrent_state import StateCache
from pd.core.sequence import Sequence

MAX_STARVED_STEPS = 15
"""Once this many steps in a row have prefilled only younger prompts, the oldest prompt goes first."""


@dataclass(frozen=True)
class TokenBudget:
    """The limits on the prompt tokens in one step. Decode tokens do not count against them."""

    chunk_tokens: int
    """The limit for any step."""

    shared_chunk_tokens: int
    """The limit for a step that prefill shares with decodes, and so keeps running sequences waiting."""

    fills_steps: bool = False
    """Whether any prompt may be cut to use up the limit, and not only the step's first.

    That delays the prompts which end in the step. It pays on a GPU, where a fuller step costs less for each token.
    """


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes, from position `start` up to `end`. Treat it as immutable."""

    sequence: Sequence
    start: int
    end: int
    state_slots: tuple[int, int]  # the slots that recurrent state is read from and written to
    does_sample: bool  # whether a token is sampled after this chunk

    @property
    def is_stale(self) -> bool:
        """True if the chunk was scheduled ahead, on a result that the step before it did not give.

        It may be asked only while the chunk's step is the oldest in flight.
        """
        return self.start != self.sequence.num_computed_tokens or self.end > len(self.sequence.tokens)


class KVLoader:
    """The scheduler's interface for loading a sequence's KV from outside the pool. This base class loads nothing."""

    def num_external_tokens(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens may need no computing once its KV is loaded."""
        return 0

    def start_or_poll_load(self, sequence: Sequence) -> bool:
        """Starts or checks the load for a sequence whose turn has come, and returns whether it must wait.

        A loader that makes a sequence wait allocates it later.
        """
        return False

    def release(self, sequence: Sequence) -> None:
        """Releases what was loaded for a sequence that is about to be allocated, or has been aborted."""


class Scheduler:
    """Decides which tokens each step computes, and which sequences hold pages."""

    def __init__(
        self, pool: PagePool, budget: TokenBudget, states: StateCache | None = None, *, has_two_formulas: bool = False
    ) -> None:
        """With `has_two_formulas`, the KV of a generated token never serves as that of a prompt's, or the reverse."""
        self.pool = pool
        self.states = states or StateCache()
        self.kv_loader = KVLoader()
        self.preemptions = 0
        self.tokens_cached = 0
        self._budget = budget
        self._has_two_formulas = has_two_formulas
        self._sequences: dict[Sequence, None] = {}  # waiting and running, oldest first
        self._in_flight: list[dict[Sequence, Chunk]] = []  # the current step, and perhaps the next
        self._aborted_in_flight: dict[Sequence, None] = {}  # These keep their pages until their steps end.
        self._starved_steps = 0  # of the oldest prompt

    @property
    def num_waiting(self) -> int:
        """How many submitted sequences have no pages."""
        return sum(not sequence.pages for sequence in self._sequences)

    @property
    def num_runnable(self) -> int:
        """How many sequences have tokens to compute and are not paused."""
        return sum([len(each.tokens) > each.num_computed_tokens and not each.is_paused for each in self._sequences])

    @property
    def num_decoding(self) -> int:
        """How many sequences generate tokens here, including those that must still be prefilled."""
        return sum(sequence.sampling is not None for sequence in self._sequences)

    @property
    def num_backlog_tokens(self) -> int:
        """How many tokens are still to be prefilled."""
        return sum(map(self._num_tokens_to_prefill, self._prefills()))

    def cached_tokens(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens the prefix cache would save it from computing."""
        hashes = self.states.resumable_prefix(self.reusable_hashes(sequence))
        return len(self.pool.lookup(hashes)) * self.pool.page_tokens

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """Returns the hashes of the sequence's pages that may come from a cache."""
        num_tokens = sequence.num_reusable_tokens
        return self._hash_pages(sequence, num_tokens)[: num_tokens // self.pool.page_tokens]

    def pages_needed_for(self, steps: int) -> int:
        """Returns how many more pages the submitted sequences may take in this many decode steps."""
        needed = 0
        for sequence in self._sequences:
            length = min(len(sequence.tokens) + steps, sequence.max_length) - sequence.num_dropped_tokens
            needed += max(0, pages_for(length, self.pool.page_tokens) - len(sequence.pages))
        return needed

    def allocate(self, sequence: Sequence, spare_pages: int = 0, *, for_transfer: bool = False) -> bool:
        """Gives the sequence its cached prefix and new pages for its other tokens.

        Returns False, and takes nothing, unless `spare_pages` would stay available. `for_transfer` says that the new
        pages will be filled by a prefill node, and not computed here.
        """
        self.kv_loader.release(sequence)
        states = self.states
        page_tokens = self.pool.page_tokens
        hashes = self.reusable_hashes(sequence)
        shared_end = len(self.pool.lookup(hashes)) * page_tokens
        hashes = states.skippable_prefix(sequence, hashes) if for_transfer else states.resumable_prefix(hashes)
        if not states.has_room():
            return False
        acquired = self.pool.acquire(hashes, pages_for(len(sequence.tokens), page_tokens), spare_pages)
        if acquired is None:
            return False

        sequence.pages, sequence.num_hashed_pages = acquired
        sequence.num_computed_tokens = sequence.num_hashed_pages * page_tokens
        if for_transfer:
            states.allocate_for_transfer(sequence)
        else:
            states.resume(sequence, shared_end)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.tokens_cached += sequence.num_computed_tokens
        return True

    def submit(self, sequence: Sequence) -> None:
        """Queues a sequence. One that has no pages yet is allocated when its turn comes."""
        self._sequences[sequence] = None
        self._cache_full_pages(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Removes a sequence, and frees its pages as soon as no step can touch them."""
        self._sequences.pop(sequence, None)
        self.kv_loader.release(sequence)
        if self._is_in_flight(sequence):
            self._aborted_in_flight[sequence] = None
        else:
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """Returns the chunks of the next step: decodes first, and then prefills.

        One step may be in flight. The result is then empty if pages or state slots are short, because no sequence can
        be preempted while a step may use its pages.
        """
        assert len(self._in_flight) < 2
        decodes = self._decode_starts()
        page_tokens = self.pool.page_tokens
        need_a_page = [
            sequence
            for sequence, start in decodes.items()
            if start - sequence.num_dropped_tokens >= len(sequence.pages) * page_tokens
        ]
        if self._in_flight and not self._has_room_ahead(len(decodes), len(need_a_page)):
            return []

        youngest_first = reversed(self._sequences)
        for sequence in need_a_page:
            if sequence.pages and not self._add_page(sequence, youngest_first):
                del decodes[sequence]
        begin_step = self.states.begin_step
        chunks = [
            Chunk(each, start, start + 1, begin_step(each), True) for each, start in decodes.items() if each.pages
        ]

        token_budget = self._budget.chunk_tokens
        if chunks:
            token_budget = min(token_budget, self._budget.shared_chunk_tokens)
        chunks += self._schedule_prefills(max(token_budget, self.states.min_chunk_tokens))
        if chunks:
            self._in_flight.append({chunk.sequence: chunk for chunk in chunks})
        return chunks

    def commit(self, computed: list[Chunk]) -> set[Sequence]:
        """Ends the oldest step in flight, and returns the sequences that were aborted while it ran.

        A chunk of that step which is not in `computed` is discarded, and will be scheduled again.
        """
        for chunk in computed:
            self.advance(chunk.sequence, chunk.end)

        for sequence in self._in_flight.pop(0):
            if sequence.next_state_slots and not self._is_in_flight(sequence):  # Its chunk was discarded.
                self.states.release_slots(*sequence.next_state_slots)
                sequence.next_state_slots = []
        aborted = list(self._aborted_in_flight)
        for sequence in aborted:
            if not self._is_in_flight(sequence):
                del self._aborted_in_flight[sequence]
                self._release(sequence)
        return set(aborted)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Records that the sequence's pages now hold its KV up to `end`, and its next state slot the state there."""
        sequence.num_computed_tokens = end
        if sequence.next_state_slots:
            self.states.advance(sequence)
        if end // self.pool.page_tokens > sequence.num_hashed_pages:
            self._cache_full_pages(sequence)

    def _decode_starts(self) -> dict[Sequence, int]:
        """Returns the sequences that can decode in the next step, oldest first, each with its token's position."""
        in_flight = self._in_flight[0] if self._in_flight else {}
        starts = {}
        for sequence in self._sequences:
            if sequence.sampling is None or sequence.is_paused or not sequence.pages:
                continue
            chunk = in_flight.get(sequence)
            start = sequence.num_computed_tokens if chunk is None else chunk.end
            if start < len(sequence.tokens) - 1:
                continue
            if chunk is None or (start + 1 < sequence.max_length and not chunk.is_stale):
                starts[sequence] = start
        return starts

    def _prefills(self) -> list[Sequence]:
        """Returns the sequences that need a prefill, oldest first. Every sequence without pages does."""
        return [
            each
            for each in self._sequences
            if len(each.tokens) - each.num_computed_tokens > (1 if each.pages and each.sampling else 0)
        ]

    def _has_room_ahead(self, num_decodes: int, num_new_pages: int) -> bool:
        """Returns whether a second step can be in flight. A prefill may take a snapshot's slot and one to write."""
        num_prefills = sum(map(self._can_continue_prefill, self._prefills()))
        return num_new_pages <= self.pool.available and self.states.has_spare(num_decodes + 2 * num_prefills)

    def _num_tokens_in_flight(self, sequence: Sequence) -> int:
        chunk = self._in_flight[0].get(sequence) if self._in_flight else None
        return 0 if chunk is None else chunk.end - chunk.start

    def _can_continue_prefill(self, sequence: Sequence) -> bool:
        """Returns whether the step in flight, if there is one, leaves the sequence a prefill to build on it."""
        chunk = self._in_flight[0].get(sequence) if self._in_flight else None
        if chunk is None:
            return True
        return len(sequence.tokens) - chunk.end > (sequence.sampling is not None) and not chunk.is_stale

    def _num_tokens_to_prefill(self, sequence: Sequence) -> int:
        """Returns the sequence's uncomputed tokens, less those that a cache would give it when it is allocated."""
        if sequence.pages:
            return sequence.num_uncomputed_tokens
        num_reused = max(self.cached_tokens(sequence), self.kv_loader.num_external_tokens(sequence))
        return sequence.num_uncomputed_tokens - num_reused

    def _schedule_prefills(self, token_budget: int) -> list[Chunk]:
        """Spends the budget on prefill chunks: a starving prompt first, and then the shortest remaining prompts."""
        unfinished = self._prefills()
        prefills = [sequence for sequence in unfinished if self._can_continue_prefill(sequence)]
        starving = prefills[0] if prefills and self._starved_steps >= MAX_STARVED_STEPS else None

        # While a preempted or a starving sequence waits for pages, no other gets any, or a long one would never fit.
        # A sequence without pages was preempted if it has been allocated before, which set `num_cached_tokens`.
        needs_pages_first = (
            each for each in prefills if not each.pages and (each.num_cached_tokens is not None or each is starving)
        )
        next_for_pages = next(needs_pages_first, None)

        # A sequence without pages gives its turn to one that is about to compute the same page. It then finds that
        # page in the prefix cache, so a shared prefix is computed once.
        computing: dict[bytes, Sequence] = {}
        for sequence in unfinished:
            if sequence.pages and (page_hash := self._next_page_hash(sequence)):
                computing[page_hash] = sequence

        def num_left(sequence: Sequence) -> int:
            return self._num_tokens_to_prefill(sequence) - self._num_tokens_in_flight(sequence)

        chunks: dict[Sequence, Chunk] = {}
        for candidate in sorted(prefills, key=lambda each: (each is not starving, num_left(each))):
            least_tokens = num_left(candidate)
            if self._budget.fills_steps:
                least_tokens = min(least_tokens, self.states.min_chunk_tokens)
            if chunks and token_budget < max(1, least_tokens):
                break
            page_hash = self._next_page_hash(candidate)
            sequence = candidate
            if page_hash and not candidate.pages:
                sequence = computing.get(page_hash, candidate)

            if not sequence.pages:
                if next_for_pages not in (None, sequence):
                    continue
                is_loading = self.kv_loader.start_or_poll_load(sequence)
                if is_loading and page_hash:
                    computing[page_hash] = sequence
                if is_loading or not self.allocate(sequence):
                    continue
            if sequence is next_for_pages:
                next_for_pages = next(needs_pages_first, None)

            start = sequence.num_computed_tokens + self._num_tokens_in_flight(sequence)
            num_runnable_tokens = len(sequence.tokens) - start
            if sequence.is_paused:
                num_runnable_tokens -= 1
            if sequence in chunks or not self._can_continue_prefill(sequence):
                continue
            end = self.states.chunk_end(sequence, start, start + min(token_budget, num_runnable_tokens))
            if end > start:
                does_sample = sequence.sampling is not None and end == len(sequence.tokens)
                chunks[sequence] = Chunk(sequence, start, end, self.states.begin_step(sequence), does_sample)
                token_budget -= end - start
                if page_hash:
                    computing[page_hash] = sequence

        if not prefills or prefills[0] in chunks:
            self._starved_steps = 0
        elif chunks:
            self._starved_steps += 1
        return list(chunks.values())

    def _next_page_hash(self, sequence: Sequence) -> bytes | None:
        """Returns the hash of the first full page that the sequence would compute, if there is one."""
        hashes = self.reusable_hashes(sequence)
        index = sequence.num_hashed_pages if sequence.pages else len(self.pool.lookup(hashes))
        return hashes[index] if index < len(hashes) else None

    def _hash_pages(self, sequence: Sequence, length: int) -> list[bytes]:
        """Extends the sequence's page hashes to cover this many tokens, and returns them all."""
        prefill_end = sequence.prefill_end if self._has_two_formulas else None
        page_tokens = self.pool.page_tokens
        return hash_pages(sequence.page_hashes, sequence.tokens, length, page_tokens, sequence.salt, prefill_end)

    def _add_page(self, sequence: Sequence, youngest_first: Iterator[Sequence]) -> bool:
        """Gives the sequence a page for its newest token, by preempting younger sequences if the pool is full.

        Returns False if none is left to preempt, and the sequence must sit this step out.
        """
        while self.pool.available == 0:
            youngest = next((other for other in youngest_first if other.pages), sequence)
            if youngest is sequence:
                return False
            self._release(youngest)
            self.preemptions += 1
        sequence.pages.append(self.pool.allocate())
        return True

    def _is_in_flight(self, sequence: Sequence) -> bool:
        return any(sequence in step for step in self._in_flight)

    def _cache_full_pages(self, sequence: Sequence) -> None:
        """Offers the sequence's newly filled pages, and its recurrent state, to the prefix cache."""
        if sequence.num_dropped_tokens:  # Under sparse KV, its KV is not what its tokens alone would give.
            return
        page_tokens = self.pool.page_tokens
        num_full_pages = sequence.num_computed_tokens // page_tokens
        if num_full_pages > min(sequence.num_hashed_pages, len(sequence.page_hashes)):
            self._hash_pages(sequence, sequence.num_computed_tokens)
            for index in range(sequence.num_hashed_pages, num_full_pages):
                self.pool.cache_page(sequence.pages[index], sequence.page_hashes[index])
        sequence.num_hashed_pages = num_full_pages
        self.states.cache_snapshot(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Frees the sequence's pages and state. If it stays queued, it is prefilled again from the prefix cache."""
        if sequence.pages:
            self.states.release(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.num_computed_tokens = 0
        sequence.num_hashed_pages = 0
        sequence.num_dropped_tokens = 0
