"""Shows a run's progress on standard error: as a bar on a terminal, and otherwise as a line now and then."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pd.bench.report import describe_trial, printable
from pd.bench.results import Trial
from pd.bench.trial import TrialProgress

REDRAW_EVERY_S = 1.0
LOG_EVERY_S = 30.0


class ProgressDisplay:
    """Prints status lines, and the progress of the running trial."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    @contextlib.contextmanager
    def trial(self, label: str, trial: Trial) -> Iterator[Callable[[TrialProgress], None]]:
        """Announces a trial, yields the callback that shows its progress, and prints its outcome at the end."""
        title = printable(f"{label} at {trial.load}")
        is_live = self._console.is_interactive
        live = Live(console=self._console, auto_refresh=False, transient=True)
        started_at = shown_at = time.monotonic()

        def show(progress: TrialProgress) -> None:
            nonlocal shown_at
            if time.monotonic() - shown_at < (REDRAW_EVERY_S if is_live else LOG_EVERY_S):
                return
            shown_at = time.monotonic()
            counts = f"{progress.ended} of {trial.planned} ended, {progress.open} open, {progress.missed} missed"
            line = f"{counts}, {shown_at - started_at:.0f} s"
            if is_live:
                row = Table.grid(padding=(0, 1))
                row.add_row(ProgressBar(trial.planned, progress.ended, width=24), Text(line))
                live.update(row, refresh=True)
            else:
                self.say(f"{title}: {line}")

        span = f" over about {trial.planned / trial.load.rate:,.0f} s" if trial.load.rate else ""
        self.say(f"{title}: sending {trial.planned} requests{span}")
        with live if is_live else contextlib.nullcontext():
            yield show
        self.say(f"{title}: {describe_trial(trial)}")
