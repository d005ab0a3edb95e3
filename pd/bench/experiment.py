"""Runs all trials of a benchmark.

The servers take turns trial by trial, so that a change in the host's speed affects them alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import aiohttp

from pd.bench.progress import ProgressDisplay
from pd.bench.results import BenchResults, OfferedLoad, ServerResults, Trial
from pd.bench.servers import ProbedServer, wait_idle
from pd.bench.trial import TrialRunner
from pd.bench.workloads import PromptGenerator, Workload, count_requests


@dataclass(frozen=True)
class ExperimentPlan:
    """What to measure on each server."""

    workload: Workload
    loads: list[OfferedLoad]  # one trial each; a search for goodput starts from the first
    rounds: int
    seed: int
    max_trials: int
    precision_percent: float


@dataclass
class Experiment:
    """Runs a plan's trials on each server, and saves the results after every trial."""

    http: aiohttp.ClientSession
    plan: ExperimentPlan
    results: BenchResults
    progress: ProgressDisplay
    save: Callable[[], None]

    async def run(self, probed_servers: list[ProbedServer]) -> None:
        self.results.servers = [_empty_results(probed) for probed in probed_servers]
        self.save()

        order = list(zip(probed_servers, self.results.servers, strict=True))
        max_trials = self.plan.max_trials if self.results.is_search else len(self.plan.loads)
        for round_index in range(self.plan.rounds):
            turns = [(probed, server, self._loads(server, round_index)) for probed, server in order]
            for _ in range(max_trials):
                for probed, server, loads in turns:
                    if not server.is_gone and (load := next(loads, None)):
                        trial = Trial(load, round_index, planned=count_requests(self.plan.workload))
                        await self._measure(probed, server, trial)
            order.reverse()  # No server always goes first.

        self.results.is_complete = True
        self.save()

    def _loads(self, server: ServerResults, round_index: int) -> Iterator[OfferedLoad]:
        """Yields one server's loads for one round. In a search, each rate depends on the trials before it."""
        if not self.results.is_search:
            yield from self.plan.loads
            return
        start_rate = self.plan.loads[0].rate or 1
        while rate := server.rate_search(round_index).next_rate(start_rate, self.plan.precision_percent):
            yield OfferedLoad(rate=rate)

    async def _measure(self, probed: ProbedServer, server: ServerResults, trial: Trial) -> None:
        """Runs one trial. If any request failed or was cancelled, it then waits for the server to become idle."""
        server.trials.append(trial)
        try:
            with self.progress.trial(probed.label, trial) as on_progress:
                runner = TrialRunner(
                    self.http,
                    probed.server,
                    probed.prompt_format,
                    trial,
                    prompts=PromptGenerator(self.plan.seed),  # A new salt prevents cache hits from earlier trials.
                    targets=self.results.targets,
                    stops_early=self.results.is_search,
                    on_progress=on_progress,
                )
                await runner.run(self.plan.workload)
        finally:
            self.save()

        if any(record.status in ("error", "cancelled") for record in trial.requests):
            self.progress.say(f"{probed.label}: waiting until it is idle")
            trial.aftermath = await wait_idle(self.http, probed)


def _empty_results(probed: ProbedServer) -> ServerResults:
    server = probed.server
    return ServerResults(
        probed.label, server.url, server.model, probed.software, probed.prompt_format, server.takes_ignore_eos
    )
