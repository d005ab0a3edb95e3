"""Gives each server its trials, in turns."""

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
    workload: Workload
    loads: list[OfferedLoad]  # for a search, where it starts
    rounds: int
    seed: int
    max_trials: int
    precision_percent: float


@dataclass
class Experiment:
    http: aiohttp.ClientSession
    plan: ExperimentPlan
    results: BenchResults
    progress: ProgressDisplay
    save: Callable[[], None]

    async def run(self, subjects: list[ProbedServer]) -> None:
        self.results.servers = [_introduce(subject) for subject in subjects]
        self.save()

        order = list(zip(subjects, self.results.servers, strict=True))
        for number in range(self.plan.rounds):
            turns = [(subject, server, self._loads(server, number)) for subject, server in order]
            for _ in range(self.plan.max_trials if self.results.is_search else len(self.plan.loads)):
                for subject, server, loads in turns:
                    if not server.is_gone and (load := next(loads, None)):
                        await self._measure(subject, server, Trial(load, number, count_requests(self.plan.workload)))
            order.reverse()  # No server always goes first.

        self.results.is_complete = True
        self.save()

    def _loads(self, server: ServerResults, number: int) -> Iterator[OfferedLoad]:
        if not self.results.is_search:
            yield from self.plan.loads
            return
        while rate := server.rate_search(number).next_rate(self.plan.loads[0].rate or 1, self.plan.precision_percent):
            yield OfferedLoad(rate=rate)

    async def _measure(self, subject: ProbedServer, server: ServerResults, trial: Trial) -> None:
        server.trials.append(trial)
        try:
            with self.progress.trial(subject.label, trial) as on_tally:
                writer, targets, stops_early = (
                    PromptGenerator(self.plan.seed),
                    self.results.targets,
                    self.results.is_search,
                )
                driver = TrialRunner(
                    self.http, subject.server, subject.form, trial, writer, targets, stops_early, on_tally
                )
                await driver.run(self.plan.workload)
        finally:
            self.save()

        if any(record.status in ("error", "cancelled") for record in trial.requests):
            self.progress.say(f"{subject.label}: waiting until it is quiet")
            trial.aftermath = await wait_idle(self.http, subject)


def _introduce(subject: ProbedServer) -> ServerResults:
    server = subject.server
    return ServerResults(
        subject.label, server.url, server.model, subject.software, subject.form, server.takes_ignore_eos
    )
