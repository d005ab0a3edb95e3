"""Makes cases of the measurements in `benchmarks.handoff`."""

from collections.abc import Iterator

from benchmarks import handoff
from benchmarks.gpu.results import Outcome, Target
from benchmarks.gpu.runner import Case
from benchmarks.gpu.shapes import Run
from benchmarks.gpu.timing import DEVICE, IS_INTERPRETED


def transfer_cases(run: Run) -> Iterator[Case]:
    kv = run.sizes.prompt_kv
    sender = handoff.Sender(kv, DEVICE)
    yield Case(f"one process, {kv}", lambda: _copy_outcome(sender.time_local_copy()))
    yield Case("checksum, on each node", lambda: _checksum_outcome(sender.time_checksum_ms()))
    yield Case(f"ipc, {kv}", lambda: _measure_ipc(sender))


def _measure_ipc(sender: handoff.Sender) -> Outcome:
    if IS_INTERPRETED:
        return Outcome("Triton's interpreter has no CUDA IPC", status="skipped")
    times = sender.time_ipc()
    return _copy_outcome(times, Target(f"{handoff.TARGET:.0%}", times.share >= handoff.TARGET))


def _copy_outcome(times: handoff.CopyTimes, *targets: Target) -> Outcome:
    return Outcome(str(times), {"time_ms": times.scattered_ms, "plain_copy_ms": times.plain_ms}, targets)


def _checksum_outcome(time_ms: float) -> Outcome:
    return Outcome(f"{time_ms:.3f} ms", {"time_ms": time_ms})
