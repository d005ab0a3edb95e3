"""Measures a real cluster from a client: a router, a prefill node and a decode node, which share the one GPU."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import median

from benchmarks.cluster import serve
from benchmarks.gpu.results import Outcome
from benchmarks.gpu.runner import Case
from benchmarks.gpu.shapes import Run, Shape
from pd.bench.client import ServerProfile, TimedReply, connect, send


def cluster_cases(run: Run, shape: Shape) -> Iterator[Case]:
    """Starts `pd serve`, and yields its cases. Every prompt goes to the prefill node, so its KV is transferred."""
    sizes = run.sizes
    model = str(run.checkpoint(shape))
    flags = ["--device", "cuda", "--cache-dir", str(run.cache_dir), "--local-prefill-below", "0"]
    flags += ["--chunk-tokens", str(sizes.prefill_tokens), "--max-sequences", str(max(sizes.batch_sizes))]
    flags += ["--tuning-budget", str(run.tuning_budget_s)]
    with contextlib.ExitStack() as stack:
        try:
            cluster = stack.enter_context(serve(*flags, model=model, threads=None))
        except RuntimeError as error:
            raise RuntimeError("pd serve ended before it was ready, and printed why on standard error") from error
        yield Case("start", lambda: Outcome(f"ready in {cluster.start_s:.1f} s", {"start_s": cluster.start_s}))

        client = _Client(ServerProfile(cluster.url, model), shape.config.vocab_size)
        for tokens in (sizes.decode_context, sizes.prefill_tokens):
            yield Case(f"TTFT of {tokens} tokens", partial(client.measure_ttft, tokens, sizes.rounds))
        for streams in sizes.batch_sizes:
            name = f"{streams} at once, {sizes.stream_tokens} tokens in and out"
            yield Case(name, partial(client.measure_streams, streams, sizes.stream_tokens))


class _Client:
    """Sends random prompts, none of which is in a prefix cache."""

    def __init__(self, server: ServerProfile, vocab_size: int) -> None:
        self._server = server
        self._token_ids = range(vocab_size)
        self._rng = random.Random(0)

    def measure_ttft(self, prompt_tokens: int, rounds: int) -> Outcome:
        """Measures the TTFT of one prompt at a time. The first prompt only warms up."""
        _, *replies = (self._send(1, prompt_tokens, max_tokens=1)[0] for _ in range(1 + rounds))
        ttft_ms = 1e3 * median(reply.token_times_s[0] for reply in replies)
        return Outcome(f"{ttft_ms:.1f} ms", {"ttft_ms": ttft_ms})

    def measure_streams(self, streams: int, tokens: int) -> Outcome:
        """Measures requests that arrive together. The throughput is over the time until the last one has ended."""
        replies = self._send(streams, tokens, max_tokens=tokens)
        elapsed_s = time.monotonic() - min(reply.due_at for reply in replies)
        tokens_per_s = sum(reply.output_tokens or 0 for reply in replies) / elapsed_s
        times_s = [reply.token_times_s for reply in replies]
        ttft_ms = 1e3 * median(each[0] for each in times_s)
        tpot_ms = 1e3 * median((each[-1] - each[0]) / (tokens - 1) for each in times_s)
        longest_gap_ms = 1e3 * max((last - first for each in times_s for first, last in pairwise(each)), default=0)

        text = f"{tokens_per_s:,.0f} output tokens/s; median TTFT {ttft_ms:.1f} ms; median TPOT {tpot_ms:.2f} ms"
        figures = {"tokens_per_s": tokens_per_s, "ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
        return Outcome(text, figures | {"longest_gap_ms": longest_gap_ms})

    def _send(self, count: int, prompt_tokens: int, max_tokens: int) -> list[TimedReply]:
        """Sends this many requests at once, and raises RuntimeError if any fails."""
        prompts = [self._rng.choices(self._token_ids, k=prompt_tokens) for _ in range(count)]

        async def send_all() -> list[TimedReply]:
            async with connect() as http:
                return await asyncio.gather(*(send(http, self._server, prompt, max_tokens) for prompt in prompts))

        replies = asyncio.run(send_all())
        if errors := [reply.error for reply in replies if reply.error]:
            raise RuntimeError(f"{len(errors)} of {count} requests failed, the first with: {errors[0]}")
        return replies
