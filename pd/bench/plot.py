"""Plots results. This is the only module that needs matplotlib."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from pd.bench.report import describe_workload, printable
from pd.bench.results import BenchResults
from pd.bench.summary import TrialSummary, compare, goodput, percentile

MAX_POINTS = 2000
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True}


def render_plot(results: BenchResults, kind: str) -> bytes:
    """Returns an image with four charts of the results. `kind` is png, svg or pdf."""
    image = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # A label's letter that the font lacks is drawn as a box.
        _figure(results).savefig(image, format=kind, dpi=130)
    return image.getvalue()


def _figure(results: BenchResults) -> Figure:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    ttft, itl, throughput, fourth = figure.subplots(2, 2).flat
    loads = compare(results)

    if loads:
        load, summaries = list(loads.items())[-1]
        _plot_cdfs(ttft, f"First token, at {load}", "requests", [each.ttfts_s for each in summaries])
        _plot_cdfs(itl, f"Gap between tokens, at {load}", "gaps", [each.itls_s for each in summaries])
    _plot_bars(throughput, "Throughput", "output tokens/s", loads, lambda each: each.output_tokens_per_s)

    if results.is_search:
        _plot_search(fourth, results)
    elif len(loads) > 1 and not results.targets.has_latency_target:
        _plot_bars(fourth, "First token, p90", "ms", loads, lambda each: (percentile(each.ttfts_s, 90) or 0) * 1000)
    else:
        title = "Requests that met the targets" if results.targets.has_latency_target else "Requests answered"
        _plot_bars(fourth, title, "%", loads, lambda each: 100 * each.met / len(each.requests))

    keys = [Patch(color=f"C{index}") for index in range(len(results.servers))]
    labels = [printable(server.label) for server in results.servers]
    figure.legend(keys, labels, loc="outside lower center", ncols=4, frameon=False)
    title = describe_workload(results) + ("" if results.is_complete else " (unfinished)")
    figure.suptitle(textwrap.fill(printable(title), 110))
    return figure


def _plot_cdfs(axes: Axes, title: str, counted: str, servers: list[list[float]]) -> None:
    """Plots the cumulative distribution of each server's sorted latencies, thinned to about MAX_POINTS."""
    for index, times_s in enumerate(servers):
        ranks = [*range(0, len(times_s), len(times_s) // MAX_POINTS + 1), len(times_s) - 1] if times_s else []
        times_ms = [times_s[rank] * 1000 for rank in ranks]
        shares = [(rank + 1) / len(times_s) for rank in ranks]
        axes.step(times_ms[:1] + times_ms, [0] * bool(ranks) + shares, where="post", color=f"C{index}")

    axes.set(title=title, xlabel="ms", ylabel=f"{counted} at most this long", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    _choose_x_scale(axes, [time_s for times_s in servers for time_s in times_s])


def _choose_x_scale(axes: Axes, values: Sequence[float]) -> None:
    """Makes the x axis logarithmic if the values lie more than a factor of ten apart."""
    positive = [value for value in values if value > 0]
    spread = max(positive) / min(positive) if positive else 1
    if spread > 10:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spread < 1000 else (1,)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _plot_bars(
    axes: Axes, title: str, unit: str, loads: dict[str, list[TrialSummary]], value: Callable[[TrialSummary], float]
) -> None:
    """Plots one group of bars for each load, with one bar for each server."""
    for position, summaries in enumerate(loads.values()):
        width = 0.8 / max(1, len(summaries))
        for index, summary in enumerate(summaries):
            if summary.requests:
                height = value(summary)
                bar = axes.bar(position - 0.4 + width * (index + 0.5), height, width * 0.9, color=f"C{index}")
                axes.bar_label(bar, [f"{height:,.0f}" if height >= 100 else f"{height:.3g}"], fontsize=8)
    axes.set_xticks(range(len(loads)), [textwrap.fill(load, 12 if len(loads) > 3 else 30) for load in loads])
    axes.set(title=title, ylabel=unit, xlim=(-0.6, len(loads) - 0.4))
    axes.margins(y=0.1)


def _plot_search(axes: Axes, results: BenchResults) -> None:
    """Plots the rates that each server's search for goodput tried."""
    rates = []
    for index, server in enumerate(results.servers):
        for trial in server.trials:
            if trial.load.rate and trial.outcome != "interrupted":
                rates.append(trial.load.rate)
                axes.plot(trial.load.rate, index, "o" if trial.outcome == "passed" else "x", color=f"C{index}")
        if best := goodput(server):
            axes.annotate(f"{best:.3g}", (best, index), (0, 9), textcoords="offset points", ha="center", weight="bold")

    axes.set_yticks(range(len(results.servers)), [printable(server.label)[:24] for server in results.servers])
    axes.set(title="Goodput: rates that passed (●) and failed (x)", xlabel="requests/s")
    axes.set_ylim(len(results.servers) - 0.4, -0.6)
    axes.grid(alpha=0.3)
    _choose_x_scale(axes, rates)
    if axes.get_xscale() == "linear":
        axes.set_xlim(0, 1.05 * max(rates, default=1))
