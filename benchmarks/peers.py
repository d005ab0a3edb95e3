"""pd against other servers of the same model, on the same cores and in turns.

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

FIRST, EACH = "first token of a lone 512-token prompt", "each token after it"
CROWD = "each token, 16 clients at 256 in and 128 out"
GAP, LONG = "p99 gap in 4 streams beside 2,048-token prompts", "first token of those prompts"
TURNS = "first token of a 4,000-token chat", "of its second turn"
TARGETS = {FIRST: 0.9, EACH: 0.75, CROWD: 0.7, GAP: 0.02, LONG: 1.5}

Seconds = dict[str, float]


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    subject: ProbedServer

    async def ask(self, prompt: Prompt, max_tokens: int, reply: TimedReply | None = None) -> TimedReply:
        reply = await send(self.http, self.subject.server, prompt, max_tokens, reply)
        if reply.error or reply.output_tokens != max_tokens:
            raise SystemExit(f"{self.subject.label}: {reply.error or 'a reply ended early'}")
        return reply


def new_prompt(tokens: int) -> list[int]:
    return PromptGenerator().token_ids([PromptBlock("prompt", tokens)])


async def lone(client: Client) -> Seconds:
    times = [(await client.ask(new_prompt(512), 65)).token_times_s for _ in range(3)]
    return {FIRST: median(each[0] for each in times), EACH: median((each[-1] - each[0]) / 64 for each in times)}


async def crowd(client: Client) -> Seconds:
    async def ask_twice() -> None:
        for _ in range(2):
            await client.ask(new_prompt(256), 128)

    began_at = time.monotonic()
    await asyncio.gather(*(ask_twice() for _ in range(16)))
    return {CROWD: (time.monotonic() - began_at) / (16 * 2 * 128)}


async def more_tokens(streams: list[TimedReply], count: int) -> None:
    goals = [len(stream.chunks) + count for stream in streams]
    async with asyncio.timeout(60):
        while any(len(stream.chunks) < goal for stream, goal in zip(streams, goals, strict=True)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def disturbed(client: Client) -> Seconds:
    """The gaps are those that end while three long prompts are read, one after another."""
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
    return {GAP: gaps[len(gaps) * 99 // 100], LONG: median(firsts)}


async def chat(client: Client) -> Seconds:
    opening = PromptMessage("user", PromptGenerator().text([PromptBlock("document", 3970)]))
    first = await client.ask((opening,), 32)
    second = await client.ask(
        (opening, PromptMessage("assistant", first.text), PromptMessage("user", "Please go on.")), 32
    )
    return dict(zip(TURNS, (first.token_times_s[0], second.token_times_s[0]), strict=True))


WORK: dict[str, Callable[[Client], Awaitable[Seconds]]] = {
    work.__name__: work for work in (lone, crowd, disturbed, chat)
}


async def measure(work: Callable[[Client], Awaitable[Seconds]], clients: list[Client], rounds: int) -> list[Seconds]:
    results: list[list[Seconds]] = [[] for _ in clients]
    for _ in range(rounds):
        for client, own in zip(clients, results, strict=True):
            own.append(await work(client))
            await wait_idle(client.http, client.subject)
    return [{name: median(each[name] for each in own) for name in own[0]} for own in results]


def report(labels: list[str], results: list[Seconds], peers: int) -> None:
    """pd comes first, and the servers with small chunks follow the peers."""
    ours = results[0]
    for name in ours:
        figures = "; ".join(f"{label} {own[name] * 1e3:,.1f}" for label, own in zip(labels, results, strict=True))
        if name not in TARGETS or not peers:
            print_result(name, f"{figures} ms")
            continue
        ratio = ours[name] / min(own[name] for own in results[1 : 1 + peers])
        print_result(name, f"{figures} ms; {ratio:.3f}x", f"{TARGETS[name]}x", ratio <= TARGETS[name])

    if GAP in ours and results[1 + peers :]:
        ratio = ours[GAP] / min(own[GAP] for own in results[1 + peers :])
        print_result("that gap against small chunks'", f"{ratio:.2f}x", "a third", ratio < 1 / 3)
    if TURNS[0] in ours:
        ratio = ours[TURNS[0]] / ours[TURNS[1]]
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
            report([client.subject.label for client in chosen], results, len(arguments.peers))


if __name__ == "__main__":
    asyncio.run(main())
