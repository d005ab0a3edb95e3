"""Computes statistics, such as TTFT, ITL, throughput and goodput, from the recorded requests."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pd.bench.results import BenchResults, OfferedLoad, RequestRecord, ServerResults, Trial
from pd.bench.slo import nearest_rank


def percentile(values: Sequence[float], percent: float) -> float | None:
    """Returns the nearest-rank percentile, which is always one of the values, or None if there are none."""
    return sorted(values)[nearest_rank(percent, len(values)) - 1] if values else None


def itls_s(record: RequestRecord) -> list[float]:
    """Returns a request's inter-token latencies. Tokens that arrived in one chunk have an ITL of zero."""
    between_chunks = [later - earlier for earlier, later in itertools.pairwise(record.token_times_s)]
    return between_chunks + [0.0] * (record.output_tokens - len(record.token_times_s))


@dataclass(frozen=True)
class TrialSummary:
    """The statistics of one or several trials. Latency and throughput count only the requests that were answered."""

    trials: Sequence[Trial]

    @cached_property
    def requests(self) -> list[RequestRecord]:
        return [record for trial in self.trials for record in trial.requests]

    @cached_property
    def answered(self) -> list[RequestRecord]:
        return [record for record in self.requests if record.status in ("ok", "short")]

    @cached_property
    def ttfts_s(self) -> list[float]:
        return sorted(record.token_times_s[0] for record in self.answered if record.token_times_s)

    @cached_property
    def itls_s(self) -> list[float]:
        return sorted(gap for record in self.answered for gap in itls_s(record))

    @property
    def met(self) -> int:
        """The number of requests that met the SLO."""
        return sum(record.miss is None for record in self.answered)

    @property
    def misses(self) -> Counter[str]:
        return Counter(record.miss for record in self.requests if record.miss)

    @property
    def requests_per_s(self) -> float:
        return self._per_s(len(self.answered))

    @property
    def prompt_tokens_per_s(self) -> float:
        return self._per_s(sum(record.prompt_tokens for record in self.answered))

    @property
    def output_tokens_per_s(self) -> float:
        return self._per_s(sum(record.output_tokens for record in self.answered))

    def count(self, status: str) -> int:
        return sum(record.status == status for record in self.requests)

    def _per_s(self, count: int) -> float:
        duration_s = sum(trial.duration_s for trial in self.trials)
        return count / duration_s if duration_s else 0.0


def goodput(server: ServerResults) -> float | None:
    """Returns the median of the rounds' highest passing rates, or None if no rate passed in the median round.

    Of two middle rounds, it takes the lower.
    """
    rates = [search.passed or 0.0 for search in server.rate_searches() if search.passed or search.failed]
    return percentile(rates, 50) or None


def compare(results: BenchResults) -> dict[str, list[TrialSummary]]:
    """Returns, for each load, one summary for each server, with all rounds taken together.

    A search for goodput gives a single entry, which covers each server's passing trials at its own goodput.
    """
    if results.is_search:
        return {
            "each server's goodput": [
                _summarize(server, OfferedLoad(goodput(server)), "passed") for server in results.servers
            ]
        }
    loads = dict.fromkeys(trial.load for server in results.servers for trial in server.trials)
    return {str(load): [_summarize(server, load) for server in results.servers] for load in loads}


def _summarize(server: ServerResults, load: OfferedLoad, outcome: str | None = None) -> TrialSummary:
    return TrialSummary([trial for trial in server.trials if trial.load == load and outcome in (None, trial.outcome)])
