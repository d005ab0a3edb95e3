"""Prints results as tables, with the servers side by side."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pd.bench.results import BenchResults, ServerResults, Trial
from pd.bench.slo import SLO, RateSearch
from pd.bench.summary import TrialSummary, compare, goodput, percentile

MAX_ERRORS_SHOWN = 3
NOTABLE_LAG_S = 0.1

Row = tuple[str, Callable[[TrialSummary], str]]


def printable(text: str) -> str:
    """Replaces control characters, so that a server's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def describe_trial(trial: Trial) -> str:
    """Returns one line with a trial's outcome, its duration and its misses."""
    summary = TrialSummary([trial])
    misses = ", ".join(f"{count} {cause}" for cause, count in summary.misses.most_common())
    counts = f"{summary.met} of {trial.planned} met, " + (f"missed: {misses}" if misses else "none missed")
    outcome = "failed early" if trial.outcome == "stopped" else trial.outcome
    return f"{outcome} after {trial.duration_s:.1f} s; {counts}"


def print_results(results: BenchResults) -> None:
    console = Console(width=1000)  # A narrow terminal wraps the lines, and no figure is cut short.
    for part in _sections(results):
        console.print(Text(printable(part)) if isinstance(part, str) else part)


def describe_workload(results: BenchResults) -> str:
    settings = (f"{name.replace('_', ' ')} {value}" for name, value in results.workload.items() if name != "sha256")
    return ", ".join(settings)


def _sections(results: BenchResults) -> Iterator[str | Table]:
    """Yields the report's lines and tables in order."""
    labels = [server.label for server in results.servers]
    yield f"Workload: {describe_workload(results)}"
    if results.targets.has_latency_target:
        yield f"Targets: {_describe_targets(results.targets)}"
    for server in results.servers:
        software = f" ({server.software})" if server.software else ""
        yield f"{server.label}: {server.model} at {server.url}{software}; prompts as {server.prompts}"

    if results.is_search:
        yield ""
        yield from (
            f"{each.label} at {trial.load}: {describe_trial(trial)}"
            for each in results.servers
            for trial in each.trials
        )
        yield ""
        yield _table(["Goodput", *labels], _goodput_rows(results.servers))

    for load, summaries in compare(results).items():
        if any(summary.requests for summary in summaries):
            rows = [
                [name, *(cell(each) if each.requests else "-" for each in summaries)] for name, cell in _rows(summaries)
            ]
            yield ""
            yield _table([f"At {load}", *labels], rows)

    notes = [f"{server.label}: {note}" for server in results.servers for note in _notes(server)]
    if not results.is_complete:
        notes.append("The run did not reach its end, and these are its results so far.")
    if notes:
        yield ""
        yield from notes


def _describe_targets(targets: SLO) -> str:
    per_token = f" plus {targets.ttft_ms_per_token:g} ms a prompt token" if targets.ttft_ms_per_token else ""
    first = [f"a first token within {targets.ttft_ms:g} ms{per_token}"] if targets.ttft_ms or per_token else []
    gap = [f"their own p99 gap under {targets.gap_ms:g} ms"] if targets.gap_ms else []
    return f"{targets.percent:g}% of requests get {' and '.join(first + gap)}"


def _goodput_rows(servers: list[ServerResults]) -> list[list[str]]:
    def bound(rate: float | None) -> str:
        return "none" if rate is None else f"{rate:.4g}"

    def by_round(end: Callable[[RateSearch], float | None]) -> list[str]:
        return [", ".join(bound(end(search)) for search in server.rate_searches()) for server in servers]

    def headline(server: ServerResults) -> str:
        if best := goodput(server):
            is_open = any(search.passed == best and not search.failed for search in server.rate_searches())
            return f"at least {best:.4g}" if is_open else f"{best:.4g}"
        failed = [search.failed for search in server.rate_searches() if search.failed and not search.passed]
        return f"under {max(failed):.4g}" if failed else "-"

    return [
        ["requests/s", *map(headline, servers)],
        ["highest rate that passed", *by_round(lambda search: search.passed)],
        ["lowest rate that failed", *by_round(lambda search: search.failed)],
    ]


def _rows(summaries: list[TrialSummary]) -> Iterator[Row]:
    """Yields each row of a load's table, as its title and a function that formats one server's cell."""
    yield "requests", lambda each: f"{len(each.requests):,}"
    yield "  met", lambda each: f"{each.met / len(each.requests):.1%}"
    yield "  errors", lambda each: f"{each.count('error'):,}"
    yield "  short replies", lambda each: f"{each.count('short'):,}"
    if any(each.count("cancelled") for each in summaries):
        yield "  cancelled", lambda each: f"{each.count('cancelled'):,}"

    yield from _latency_rows("first token", lambda each: each.ttfts_s)
    if any(record.turn for each in summaries for record in each.requests):
        yield "  p50 of later turns", lambda each: _ms(percentile(_later_turn_ttfts_s(each), 50))
    yield from _latency_rows("gap between tokens", lambda each: each.itls_s)

    yield "requests/s", lambda each: f"{each.requests_per_s:.4g}"
    yield "prompt tokens/s", lambda each: f"{each.prompt_tokens_per_s:,.1f}"
    yield "output tokens/s", lambda each: f"{each.output_tokens_per_s:,.1f}"
    yield "prompt tokens cached", _cached


def _latency_rows(name: str, values: Callable[[TrialSummary], Sequence[float]]) -> Iterator[Row]:
    def at(percent: int) -> Callable[[TrialSummary], str]:
        return lambda each: _ms(percentile(values(each), percent))

    yield f"{name}, mean ms", lambda each: _ms(statistics.fmean(values(each)) if values(each) else None)
    yield from (("  p50", at(50)), ("  p90", at(90)), ("  p99", at(99)), ("  max", at(100)))


def _later_turn_ttfts_s(summary: TrialSummary) -> list[float]:
    return [record.token_times_s[0] for record in summary.answered if record.turn and record.token_times_s]


def _cached(summary: TrialSummary) -> str:
    """Formats the share of prompt tokens that the server found in its prefix cache."""
    if all(record.cached_tokens is None for record in summary.answered):
        return "-"
    cached = sum(record.cached_tokens or 0 for record in summary.answered)
    return f"{cached / max(1, sum(record.prompt_tokens for record in summary.answered)):.1%}"


def _ms(time_s: float | None) -> str:
    return "-" if time_s is None else f"{time_s * 1000:,.1f}"


def _notes(server: ServerResults) -> Iterator[str]:
    """Yields the caveats that a reader needs in order to interpret one server's figures."""
    summary = TrialSummary(server.trials)
    errors = Counter(record.error for record in summary.requests if record.error)
    yield from (f"{count} failed with: {error}" for error, count in errors.most_common(MAX_ERRORS_SHOWN))
    if len(errors) > MAX_ERRORS_SHOWN:
        yield f"{len(errors) - MAX_ERRORS_SHOWN} more kinds of error are in the saved results"

    if summary.misses["short"]:
        cause = "ended early" if server.ignore_eos else "ended early, since it refuses ignore_eos"
        yield f"{summary.misses['short']} replies {cause}; they count as misses unless you add --allow-short"
    if not all(record.has_usage for record in summary.answered):
        yield "it sent no usage, so each chunk with text counts as one token"
    if (lag_s := max((record.sent_s for record in summary.requests), default=0)) > NOTABLE_LAG_S:
        yield f"the client sent a request {_ms(lag_s)} ms late, which counts against the server"
    if any(trial.aftermath == "busy" for trial in server.trials):
        yield "it stayed busy after a trial, which may have slowed the next one"
    if server.is_gone:
        yield "it stopped answering, and got no more trials"


def _table(header: list[str], rows: list[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
