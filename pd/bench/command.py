"""The entry point of `pd bench`. It checks all that it can before the run, and then measures and reports."""

import asyncio
import contextlib
import hashlib
import importlib
import itertools
import math
import os
import resource
import signal
import sys
from argparse import Namespace
from dataclasses import astuple
from datetime import datetime
from pathlib import Path

from pd.bench.client import connect
from pd.bench.experiment import Experiment, ExperimentPlan
from pd.bench.options import MAX_REQUESTS, ServerAddress, parse_address, parse_options
from pd.bench.progress import ProgressDisplay
from pd.bench.report import print_results
from pd.bench.results import (
    BenchResults,
    OfferedLoad,
    OutputFile,
    check_output,
    client_hardware,
    client_versions,
    encode,
    read_together,
)
from pd.bench.servers import ProbedServer, probe_server
from pd.bench.slo import SLO
from pd.bench.summary import TrialSummary
from pd.bench.traces import read_trace
from pd.bench.workloads import Workload, at_rate, count_requests, replay, synthetic
from pd.config.settings import variable
from pd.errors import StartupError

DEFAULT_REQUESTS = 100
MAX_OPEN_FILES = 2**20


def main(arguments: list[str]) -> None:
    options = parse_options(arguments)
    if not options.show:
        options.output = options.output or _default_output_path()
    _check_files(options)

    if options.show:
        _report(read_together(options.show), options.plot)
    else:
        _bench(options, arguments)


def _bench(options: Namespace, arguments: list[str]) -> None:
    """Measures the servers, and prints the results, also after Ctrl-C."""
    addresses = _addresses(options)
    workload, description = _workload(options)
    plan = ExperimentPlan(
        workload, _loads(options, workload), options.rounds, options.seed, options.max_trials, options.precision
    )
    results = BenchResults(
        command=["pd", "bench", *_without_secrets(arguments, options, addresses)],
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        versions=client_versions(),
        hardware=client_hardware(),
        workload=description,
        targets=SLO(options.ttft_ms, options.ttft_ms_per_token, options.gap_ms, options.percent, options.allow_short),
        is_search=options.goodput,
    )

    output = OutputFile(options.output)
    _raise_open_file_limit()
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_measure(options, addresses, plan, results, output))
    if results.servers:
        _announce(output, "results")
        _report(results, options.plot)

    if not results.is_complete:
        sys.exit(130)
    for server in results.servers:
        summary = TrialSummary(server.trials)
        if server.is_gone:
            raise StartupError(f"{server.label!r} stopped answering")
        if summary.count("error") == len(summary.requests):
            raise StartupError(f"{server.label!r} failed every request")


async def _measure(
    options: Namespace, addresses: list[ServerAddress], plan: ExperimentPlan, results: BenchResults, output: OutputFile
) -> None:
    """Probes each server, and runs the experiment. SIGINT and SIGTERM cancel it."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)

    progress = ProgressDisplay()
    async with connect() as http:
        probed_servers = []
        for address, model in zip(addresses, itertools.cycle(options.model or [""])):
            progress.say(f"{address.label}: warming up")
            probed = await probe_server(http, address, model, chat=options.turns > 1, timeout_s=options.timeout)
            _warn_of_long_requests(progress, probed, plan.workload)
            probed_servers.append(probed)
        await Experiment(http, plan, results, progress, lambda: output.write(encode(results))).run(probed_servers)


def _report(results: BenchResults, plot: Path | None) -> None:
    print_results(results)
    if plot:
        from pd.bench.plot import render_plot

        output = OutputFile(plot)
        output.write(render_plot(results, plot.suffix[1:].lower()))
        _announce(output, "plot")


def _announce(output: OutputFile, what: str) -> None:
    """Says where a file was saved, and why if that is not where it was meant to go."""
    reason = f", since pd {output.write_error}" if output.write_error else ""
    ProgressDisplay().say(f"Saved the {what} in {output.path}{reason}")


def _default_output_path() -> Path:
    stem = f"bench-{datetime.now():%Y%m%d-%H%M%S}"
    return Path(f"{stem}-{os.getpid()}.json" if Path(f"{stem}.json").exists() else f"{stem}.json")


def _check_files(options: Namespace) -> None:
    """Raises StartupError if an output file would clash with another file, or could not be written."""
    taken = [os.path.realpath(path) for path in (options.trace, *(options.show or ())) if path]
    for path in filter(None, (options.output, options.plot)):
        if os.path.realpath(path) in taken:
            raise StartupError(f"{path} is named twice; give each file a name of its own")
        taken.append(os.path.realpath(path))
        check_output(path, overwrite=options.overwrite)

    if options.plot:
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise StartupError(f"--plot is {options.plot}, but must end in .png, .svg or .pdf")
        try:
            importlib.import_module("pd.bench.plot")
        except ImportError as error:
            raise StartupError(f"--plot needs matplotlib; run: {sys.executable} -m pip install matplotlib") from error


def _addresses(options: Namespace) -> list[ServerAddress]:
    keys = options.api_key or [os.environ.get(variable("api_key"), "").partition(",")[0]]
    addresses = [parse_address(text, key.strip()) for text, key in zip(options.urls, itertools.cycle(keys))]
    labels = [address.label for address in addresses]
    for label in labels:
        if labels.count(label) > 1:
            raise StartupError(f"two servers are called {label!r}; label them, as in old=URL new=URL")
    return addresses


def _workload(options: Namespace) -> tuple[Workload, dict[str, str | int]]:
    """Returns the workload, and its description for the saved results."""
    description: dict[str, str | int]
    if options.trace:
        trace = read_trace(options.trace)
        if len(trace) < (options.requests or 0):
            raise StartupError(f"--requests is {options.requests:,}, but {options.trace} has only {len(trace):,}")
        trace = trace[: options.requests or MAX_REQUESTS]
        workload = replay(trace, options.shrink)
        digest = hashlib.sha256(repr([astuple(request) for request in trace]).encode()).hexdigest()
        description = {"trace": options.trace.name, "sha256": digest, "shrink": options.shrink}
    else:
        shape = {name: getattr(options, name) for name in ("prompt_tokens", "output_tokens", "prefix_tokens", "turns")}
        count = math.ceil((options.requests or DEFAULT_REQUESTS) / options.turns)
        workload = synthetic(count, **shape, seed=options.seed)
        description = shape
    return workload, {"requests": count_requests(workload), **description, "seed": options.seed}


def _loads(options: Namespace, workload: Workload) -> list[OfferedLoad]:
    if options.rate or options.goodput:
        at_rate(workload, 1)  # Refuses a trace that has no rate.
        return [OfferedLoad(rate=rate) for rate in options.rate or [1.0]]
    if options.trace and not options.concurrency:
        return [OfferedLoad()]
    return [OfferedLoad(concurrency=clients) for clients in options.concurrency or [1]]


def _without_secrets(arguments: list[str], options: Namespace, addresses: list[ServerAddress]) -> list[str]:
    """Returns the command line without API keys and passwords, for the saved results."""
    pairs = zip(options.urls, addresses, strict=True)
    public = {text: f"{address.label}={address.url}" for text, address in pairs if "@" in text}

    def hide(before: str, argument: str) -> str:
        if argument.startswith("--api-key="):
            return "--api-key=***"
        return "***" if before == "--api-key" else public.get(argument, argument)

    return list(itertools.starmap(hide, itertools.pairwise(["", *arguments])))


def _warn_of_long_requests(progress: ProgressDisplay, probed: ProbedServer, workload: Workload) -> None:
    if context := probed.context_tokens:
        turns = (turn for conversation in workload for turn in conversation.turns)
        if count := sum(turn.prompt_tokens + turn.output_tokens > context for turn in turns):
            progress.say(f"{probed.label}: {count} requests exceed its context of {context:,} tokens, and will miss")


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
