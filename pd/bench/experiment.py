"""Gives each server its trials, in turns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import aiohttp

from pd.bench.progress import Progress
from pd.bench.prompts import Writer
from pd.bench.results import Load, Results, ServerResults, Trial
from pd.bench.servers import Subject, settle
from pd.bench.trial import Driver
from pd.bench.workloads import Workload, count_requests


@dataclass(frozen=True)
class Plan:
    workload: Workload
    loads: list[Load]  # for a search, where it starts
    rounds: int
    seed: int
    max_trials: int
    precision_percent: float


@dataclass
class Experiment:
    http: aiohttp.ClientSession
    plan: Plan
    results: Results
    progress: Progress
    save: Callable[[], None]

    async def run(self, subjects: list[Subject]) -> None:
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

    def _loads(self, server: ServerResults, number: int) -> Iterator[Load]:
        if not self.results.is_search:
            yield from self.plan.loads
            return
        while rate := server.bracket(number).next_rate(self.plan.loads[0].rate or 1, self.plan.precision_percent):
            yield Load(rate=rate)

    async def _measure(self, subject: Subject, server: ServerResults, trial: Trial) -> None:
        server.trials.append(trial)
        try:
            with self.progress.trial(subject.label, trial) as on_tally:
                writer, targets, stops_early = Writer(self.plan.seed), self.results.targets, self.results.is_search
                driver = Driver(self.http, subject.server, subject.form, trial, writer, targets, stops_early, on_tally)
                await driver.run(self.plan.workload)
        finally:
            self.save()

        if any(record.status in ("error", "cancelled") for record in trial.requests):
            self.progress.say(f"{subject.label}: waiting until it is quiet")
            trial.aftermath = await settle(self.http, subject)


def _introduce(subject: Subject) -> ServerResults:
    server = subject.server
    return ServerResults(
        subject.label, server.url, server.model, subject.software, subject.form, server.takes_ignore_eos
    )
