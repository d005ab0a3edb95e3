"""Replays a Mooncake trace through the real router logic, schedulers and page pools, on a fake clock."""

import argparse
import gc
import heapq
import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import quantiles

from benchmarks.report import print_result
from benchmarks.simulated import PAGE_TOKENS, ROUTER, TOKEN, Shared, SimulatedNode
from pd.bench.traces import BLOCK_TOKENS, TraceRequest, read_trace
from pd.config.settings import RoutingSettings
from pd.core.batch import ScheduledSequence
from pd.core.engine import Engine, Step
from pd.core.page_pool import PagePool, pages_for
from pd.core.scheduler import Scheduler, TokenBudget
from pd.core.sequence import Sequence
from pd.errors import StartupError
from router.cluster.control_plane import ControlPlane
from router.cluster.request import Event, Generated, Request
from router.errors import RequestError
from wire.control import Delivery
from wire.messages import AttemptId, FromNode, FromRouter, NodeStats, Role, SamplingParams, Token

NODES = 4
WORKING_SET_SHARE = 0.1
PREFILL_LOADS = (0.3, 0.8)
"""How busy the prefill pool would be with one pooled cache. The engines' speed is set to give each."""

STEP_S = 0.02
SEQUENCE_S = 0.0005
BUDGET = TokenBudget(chunk_tokens=2048, shared_chunk_tokens=128)
HEARTBEAT_S = 0.5
MESSAGE_S = 0.0002
ROLES: tuple[Role, ...] = ("prefill", "decode")

Action = Callable[[], object]


@dataclass(frozen=True)
class Outcome:
    """The results of one replay."""

    tokens_computed: int  # of prompts, by any node
    refused: int
    taken: dict[Role, list[Counter[str]]]  # each node's requests and their prompts' tokens
    first_token_s: list[float]


class Clock:
    """A simulated clock with a queue of timed actions."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def after(self, delay_s: float, action: Action) -> None:
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action))

    def every(self, period_s: float, action: Action) -> None:
        action()
        self.after(period_s, partial(self.every, period_s, action))

    def advance(self) -> None:
        self.now, _, action = heapq.heappop(self._events)
        action()


def sample(work: list[ScheduledSequence]) -> list[Token | None]:
    """Stands in for the model runner, and returns the same token for each sequence that samples."""
    return [TOKEN for scheduled in work if scheduled.samplings]


class TimedNode(SimulatedNode):
    """A simulated node with a real scheduler, whose steps take simulated time in proportion to their tokens."""

    def __init__(self, role: Role, name: str, replay: "Replay") -> None:
        self.taken: Counter[str] = Counter()
        self.engine = Engine(Scheduler(PagePool(replay.pages, PAGE_TOKENS), BUDGET), sample, lambda: replay.clock.now)
        self._replay = replay
        self._is_stepping = False
        super().__init__(role, name, self.engine.pool, replay.shared, partial(replay.to_router, name.encode()))

    def stats(self) -> NodeStats:
        return self.engine.stats().model_copy(update={"requests": len(self.sequences)})

    def allocate(self, sequence: Sequence) -> bool:
        return self.engine.allocate(sequence)

    def abort(self, sequence: Sequence) -> None:
        self.engine.abort(sequence)

    def submit(self, sequence: Sequence) -> None:
        self.taken.update(requests=1, tokens=len(sequence.tokens))
        self.engine.submit(sequence)
        self._replay.clock.after(0, self._begin_step)

    def _begin_step(self) -> None:
        if self._is_stepping:
            return
        step = self.engine.schedule()
        self.on_step([])
        if step is not None:
            self._is_stepping = True
            num_decoding = sum(len(work.tokens) == 1 for work in step.batch)
            num_prefill_tokens = sum(len(work.tokens) for work in step.batch) - num_decoding
            seconds = (
                STEP_S + SEQUENCE_S * num_decoding if num_decoding else 0
            ) + self._replay.token_s * num_prefill_tokens
            self._replay.clock.after(seconds, partial(self._end_step, step))

    def _end_step(self, step: Step) -> None:
        step.execute()
        self.on_step(self.engine.commit(step))
        self._is_stepping = False
        self._begin_step()


class Replay:
    """A real control plane and simulated nodes, which serve a trace on the simulated clock."""

    def __init__(self, pages: int, token_s: float) -> None:
        self.pages = pages
        self.token_s = token_s
        self.clock = Clock()
        self.shared = Shared("none", {})
        self.first_token_s: list[float] = []
        self.endings: Counter[str] = Counter()
        self._router = ControlPlane(RoutingSettings(), "none", self._to_node)

        names = {f"{role}-{index}": role for role in ROLES for index in range(NODES)}
        self.nodes = {name.encode(): TimedNode(role, name, self) for name, role in names.items()}
        for node in self.nodes.values():
            self.clock.every(HEARTBEAT_S, node.tick)
        self.clock.every(HEARTBEAT_S, lambda: self._router.tick(self.clock.now))

    def run(self, trace: list[TraceRequest]) -> None:
        for number, request in enumerate(trace):
            self.clock.after(HEARTBEAT_S + request.arrival_s, partial(self._submit, str(number), request))
        while self.endings.total() < len(trace):
            self.clock.advance()

    def to_router(self, peer: bytes, message: FromNode) -> None:
        self.clock.after(MESSAGE_S, lambda: self._router.receive(peer, message, self.clock.now))

    def _to_node(self, peer: bytes, message: FromRouter) -> Delivery:
        self.clock.after(MESSAGE_S, partial(self.nodes[peer].membership.receive, ROUTER, message))
        return Delivery.QUEUED

    def _submit(self, name: str, wanted: TraceRequest) -> None:
        arrived_at = self.clock.now

        def on_event(event: Event) -> None:
            if isinstance(event, RequestError):
                self.endings["refused"] += 1
            elif isinstance(event, Generated):
                self._router.dispatcher.was_read(request, len(event.tokens), self.clock.now)
                if len(request.generated) == 1:
                    self.first_token_s.append(self.clock.now - arrived_at)
                if event.finish:
                    self.endings["answered"] += 1

        prompt = tuple(itertools.chain.from_iterable([block] * BLOCK_TOKENS for block in wanted.block_ids))
        sampling = SamplingParams(seed=0, max_tokens=wanted.output_tokens)
        request = Request(name, prompt[: wanted.prompt_tokens], sampling, open_ended=False, emit=on_event)
        self._router.dispatcher.submit(request, self.clock.now)


def whole_pages(request: TraceRequest) -> list[tuple[int, int]]:
    """Names the full pages before the prompt's last token. A block's id also stands for all tokens before it."""
    starts = range(0, request.prompt_tokens - PAGE_TOKENS, PAGE_TOKENS)
    return [(request.block_ids[start // BLOCK_TOKENS], start) for start in starts]


def pooled_hits(trace: list[TraceRequest], pages: int) -> int:
    """Counts the tokens that one LRU cache of `pages` pages would hit, if it had each prompt from the moment of its
    arrival.
    """
    cache: OrderedDict[tuple[int, int], None] = OrderedDict()
    hits = 0
    for names in map(whole_pages, trace):
        hits += len(list(itertools.takewhile(cache.__contains__, names)))
        for name in reversed(names):
            cache[name] = None
            cache.move_to_end(name)
        while len(cache) > pages:
            cache.popitem(last=False)
    return hits * PAGE_TOKENS


def measure_routing(trace: list[TraceRequest]) -> None:
    pages = int(WORKING_SET_SHARE * len({name for request in trace for name in whole_pages(request)}))
    tokens = sum(request.prompt_tokens for request in trace)
    span_s = trace[-1].arrival_s
    pooled = pooled_hits(trace, NODES * pages) / tokens
    print_result("offered", f"{len(trace):,} requests in {span_s:.0f} s; {tokens / span_s:,.0f} prompt tokens a second")
    print_result("each node's pool", f"{pages * PAGE_TOKENS:,} tokens; {NODES} nodes a pool")
    print_result("one cache as large as both pools would hit", f"{pooled_hits(trace, 2 * NODES * pages) / tokens:.1%}")

    token_s = [load * NODES * span_s / (tokens * (1 - pooled)) for load in PREFILL_LOADS]
    with ProcessPoolExecutor(len(token_s)) as workers:
        outcomes = list(workers.map(partial(replay, trace, pages), token_s))
    for load, seconds, outcome in zip(PREFILL_LOADS, token_s, outcomes, strict=True):
        print_result(f"at {load:.0%} load", f"a node prefills {1 / seconds:,.0f} tokens a second")
        report(outcome, tokens, pooled)


def replay(trace: list[TraceRequest], pages: int, token_s: float) -> Outcome:
    gc.set_threshold(1_000_000)  # Each collection would walk through millions of tokens and pages.
    run = Replay(pages, token_s)
    run.run(trace)
    computed = sum(node.stats().prompt_tokens_computed for node in run.nodes.values())
    taken = {role: [node.taken for node in run.nodes.values() if node.role == role] for role in ROLES}
    return Outcome(computed, run.endings["refused"], taken, run.first_token_s)


def report(outcome: Outcome, tokens: int, pooled: float) -> None:
    rate = 1 - outcome.tokens_computed / tokens
    refused = outcome.refused
    figures = f"{rate:.1%}; one pooled cache {pooled:.1%}; {rate / pooled:.1%} of it; {refused} refused"
    print_result("  prompt tokens that no node computed", figures, "90%", rate >= 0.9 * pooled and not refused)

    for role, taken in outcome.taken.items():
        requests, prompts = (share_of_most([each[unit] for each in taken]) for unit in ("requests", "tokens"))
        figures = f"{requests:.2f}x its share of requests; {prompts:.2f}x of prompt tokens"
        print_result(f"  the busiest {role} node", figures, "1.5x", max(requests, prompts) <= 1.5)

    cuts = quantiles(outcome.first_token_s, n=100)
    print_result("  TTFT", f"median {cuts[49]:.2f} s; p99 {cuts[98]:.1f} s")


def share_of_most(counts: list[int]) -> float:
    """Returns the largest count as a multiple of the mean."""
    return max(counts) * len(counts) / sum(counts)


def scheduling_s(num_sequences: int, prompt_tokens: int = 256, steps: int = 64) -> float:
    """Returns the CPU time that scheduling takes for each decoding sequence in each step."""
    pool = PagePool(num_sequences * pages_for(prompt_tokens + steps + 1, PAGE_TOKENS), PAGE_TOKENS)
    engine = Engine(Scheduler(pool, TokenBudget(num_sequences * prompt_tokens, 1)), sample)
    sampling = SamplingParams(seed=0, max_tokens=steps + 1)
    for number in range(num_sequences):
        engine.submit(Sequence(AttemptId("", number), [number] * prompt_tokens, prompt_tokens, sampling))
    engine.step()

    started = time.process_time()
    for _ in range(steps):
        engine.step()
    return (time.process_time() - started) / steps / num_sequences


def measure_scheduling() -> None:
    costs = {num_sequences: min(scheduling_s(num_sequences) for _ in range(3)) for num_sequences in (16, 128, 1024)}
    figures = "; ".join(f"{cost * 1e6:.1f} µs with {num_sequences:,}" for num_sequences, cost in costs.items())
    print_result("scheduling a sequence for a step", figures, "flat, within 1.5x", costs[1024] <= 1.5 * costs[16])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="lines of JSON in Mooncake's format")
    try:
        trace = read_trace(parser.parse_args().trace)
    except StartupError as error:
        parser.error(str(error))
    if not trace[-1].block_ids or not trace[-1].arrival_s:
        parser.error("the trace needs hash_ids, and arrivals at more than one time")
    measure_routing(trace)
    measure_scheduling()


if __name__ == "__main__":
    main()
