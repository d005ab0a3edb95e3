"""Compares pd with other running servers of the same model, on the same cores and in turns.

python -m benchmarks.peers pd=URL llama=URL vllm=URL --small-chunks vllm-64=URL
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import aiohttp

from benchmarks.report import print_machine, print_result
from pd.bench.client import Prompt, PromptMessage, TimedReply, connect, send
from pd.bench.options import parse_address
from pd.bench.servers import ProbedServer, probe_server, wait_idle
from pd.bench.workloads import PromptBlock, PromptGenerator

LONE_TTFT = "TTFT of a lone 512-token prompt"
LONE_TPOT = "TPOT of that request"
CROWD_TPOT = "each token, 16 clients at 256 in and 128 out"
DISTURBED_ITL = "p99 ITL in 4 streams beside 2,048-token prompts"
LONG_TTFT = "TTFT of those prompts"
CHAT_TTFTS = "TTFT of a 4,000-token chat", "TTFT of its second turn"
TARGETS = {LONE_TTFT: 0.85, LONE_TPOT: 0.75, CROWD_TPOT: 0.7, DISTURBED_ITL: 0.02, LONG_TTFT: 1.2}

Seconds = dict[str, float]


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    probed: ProbedServer

    async def ask(self, prompt: Prompt, max_tokens: int, reply: TimedReply | None = None) -> TimedReply:
        reply = await send(self.http, self.probed.server, prompt, max_tokens, reply)
        if reply.error or reply.output_tokens != max_tokens:
            raise SystemExit(f"{self.probed.label}: {reply.error or 'a reply ended early'}")
        return reply


def new_prompt(tokens: int) -> list[int]:
    return PromptGenerator().token_ids([PromptBlock("prompt", tokens)])


async def lone(client: Client) -> Seconds:
    """Measures the TTFT and the TPOT of one request on an idle server."""
    times = [(await client.ask(new_prompt(512), 65)).token_times_s for _ in range(3)]
    return {
        LONE_TTFT: median(each[0] for each in times),
        LONE_TPOT: median((each[-1] - each[0]) / 64 for each in times),
    }


async def crowd(client: Client) -> Seconds:
    """Measures the time for each output token with 16 concurrent clients."""

    async def ask_twice() -> None:
        for _ in range(2):
            await client.ask(new_prompt(256), 128)

    began_at = time.monotonic()
    await asyncio.gather(*(ask_twice() for _ in range(16)))
    return {CROWD_TPOT: (time.monotonic() - began_at) / (16 * 2 * 128)}


async def more_tokens(streams: list[TimedReply], count: int) -> None:
    """Waits until each stream has received `count` more chunks."""
    goals = [len(stream.chunks) + count for stream in streams]
    async with asyncio.timeout(60):
        while any(len(stream.chunks) < goal for stream, goal in zip(streams, goals, strict=True)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def disturbed(client: Client) -> Seconds:
    """Measures the p99 ITL of four streams while three long prompts are prefilled one after another, and their TTFT."""
    streams = [TimedReply() for _ in range(4)]
    running = [asyncio.create_task(client.ask(new_prompt(32), 4000, stream)) for stream in streams]
    await more_tokens(streams, 8)

    began_at = time.monotonic()
    firsts = [(await client.ask(new_prompt(2048), 1)).token_times_s[0] for _ in range(3)]
    await more_tokens(streams, 1)
    for task in running:
        task.cancel()

    pairs = (pair for stream in streams for pair in pairwise(stream.chunks))
    gaps = sorted(later.at - earlier.at for earlier, later in pairs if later.at > began_at)
    return {DISTURBED_ITL: gaps[len(gaps) * 99 // 100], LONG_TTFT: median(firsts)}


async def chat(client: Client) -> Seconds:
    """Measures the TTFT of a long chat's first turn, and of its second, which can hit the prefix cache."""
    opening = PromptMessage("user", PromptGenerator().text([PromptBlock("document", 3970)]))
    first = await client.ask((opening,), 32)
    second = await client.ask(
        (opening, PromptMessage("assistant", first.text), PromptMessage("user", "Please go on.")), 32
    )
    return dict(zip(CHAT_TTFTS, (first.token_times_s[0], second.token_times_s[0]), strict=True))


WORK: dict[str, Callable[[Client], Awaitable[Seconds]]] = {
    work.__name__: work for work in (lone, crowd, disturbed, chat)
}


async def measure(work: Callable[[Client], Awaitable[Seconds]], clients: list[Client], rounds: int) -> list[Seconds]:
    """Runs the work on each server in turns, and returns each server's medians."""
    results: list[list[Seconds]] = [[] for _ in clients]
    for _ in range(rounds):
        for client, own in zip(clients, results, strict=True):
            own.append(await work(client))
            await wait_idle(client.http, client.probed)
    return [{name: median(each[name] for each in own) for name in own[0]} for own in results]


def report(labels: list[str], results: list[Seconds], peers: int) -> None:
    """Prints the results, which list pd first, then the peers, and then the peers that have small chunks."""
    ours = results[0]
    for name in ours:
        figures = "; ".join(f"{label} {own[name] * 1e3:,.1f}" for label, own in zip(labels, results, strict=True))
        if name not in TARGETS or not peers:
            print_result(name, f"{figures} ms")
            continue
        ratio = ours[name] / min(own[name] for own in results[1 : 1 + peers])
        print_result(name, f"{figures} ms; {ratio:.3f}x", f"{TARGETS[name]}x", ratio <= TARGETS[name])

    if DISTURBED_ITL in ours and results[1 + peers :]:
        ratio = ours[DISTURBED_ITL] / min(own[DISTURBED_ITL] for own in results[1 + peers :])
        print_result("that ITL against small chunks'", f"{ratio:.2f}x", "a third", ratio < 1 / 3)
    if CHAT_TTFTS[0] in ours:
        ratio = ours[CHAT_TTFTS[0]] / ours[CHAT_TTFTS[1]]
        print_result("pd's second turn starts sooner", f"{ratio:.0f} times", "10", ratio >= 10)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pd", metavar="[LABEL=]URL")
    parser.add_argument("peers", nargs="*", metavar="[LABEL=]URL")
    parser.add_argument("--small-chunks", nargs="+", default=[], help="Peers that are tuned for short gaps.")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print_machine()
    addresses = [parse_address(url) for url in (arguments.pd, *arguments.peers, *arguments.small_chunks)]
    async with connect() as http:
        clients = [Client(http, await probe_server(http, address)) for address in addresses]
        for name in arguments.only:
            chosen = clients if WORK[name] is disturbed else clients[: 1 + len(arguments.peers)]
            results = await measure(WORK[name], chosen, arguments.rounds)
            report([client.probed.label for client in chosen], results, len(arguments.peers))


if __name__ == "__main__":
    asyncio.run(main())
