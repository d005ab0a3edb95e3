"""Start-up with warm caches, against another install of pd; and the hashing of weights, against a plain read."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.report import LARGER_MODEL, print_machine, print_result
from pd.checkpoint.files import ModelFiles
from pd.checkpoint.hashing import BLOCK_BYTES, WeightHasher
from pd.files import cache_directory

SLOWEST_START = 1.2
SLOWEST_HASH = 0.8
"""Of a plain read's speed, when the weights come from the disk."""


def start_once(executable: Path, model: str, cache: Path) -> tuple[float, float]:
    """Returns the seconds from `pd serve` to ready, and the processor seconds that its processes took."""
    command = [str(executable), "serve", model, "--port", "0", "--device", "cpu", "--cache-dir", str(cache)]
    started = time.perf_counter()
    with subprocess.Popen([*command, "--log-level", "warning"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            if not any("ready at" in line for line in process.stdout):
                sys.exit(f"{executable} ended before it was ready")
            elapsed_s = time.perf_counter() - started
            parent = psutil.Process(process.pid)
            times = [each.cpu_times() for each in (parent, *parent.children(recursive=True))]
            return elapsed_s, sum(each.user + each.system for each in times)
        finally:
            process.terminate()


def measure_starts(executables: dict[str, Path], model: str, rounds: int, caches: Path) -> None:
    """Each install has a cache directory of its own, which a first start fills. Then they take turns."""
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in executables}
    for _ in range(1 + rounds):
        for name, executable in executables.items():
            results[name].append(start_once(executable, model, caches / name))

    medians = {}
    for name, (_, *warm) in results.items():
        elapsed, processor = zip(*warm, strict=True)
        medians[name] = median(elapsed)
        spread = f"{min(elapsed):.2f} to {max(elapsed):.2f}"
        print_result(f"warm start, {name}", f"{medians[name]:.2f} s ({spread}), {median(processor):.2f} processor s")
    if "other" in medians:
        ratio = medians["this"] / medians["other"]
        print_result("warm start, this to other", f"{ratio:.2f}", f"at most {SLOWEST_START}", ratio <= SLOWEST_START)


def read_plainly(paths: Sequence[Path]) -> float:
    buffer = bytearray(BLOCK_BYTES)
    started = time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started


def hash_afresh(paths: Sequence[Path]) -> float:
    with tempfile.TemporaryDirectory() as empty_cache, WeightHasher(paths, Path(empty_cache)) as hasher:
        started = time.perf_counter()
        hasher.start_all()
        hasher.finish()
        return time.perf_counter() - started


def evict(paths: Sequence[Path]) -> None:
    """Drops the files from the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_hashing(paths: Sequence[Path], rounds: int) -> None:
    gigabytes = sum(path.stat().st_size for path in paths) / 1e9
    preparations: dict[str, Callable[[Sequence[Path]], object]] = {"disk": evict, "page cache": read_plainly}
    for source, prepare in preparations.items():
        seconds: dict[Callable[[Sequence[Path]], float], list[float]] = {hash_afresh: [], read_plainly: []}
        for _ in range(rounds):
            for job, times in seconds.items():
                prepare(paths)
                times.append(job(paths))

        hashing, reading = (gigabytes / median(times) for times in seconds.values())
        figures = f"{hashing:.2f} GB/s, {hashing / reading:.2f} of a plain read's {reading:.2f}"
        target = f"at least {SLOWEST_HASH}" if source == "disk" else ""
        print_result(f"hashing from the {source}", figures, target, hashing / reading >= SLOWEST_HASH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGER_MODEL)
    parser.add_argument("--against", type=Path, metavar="PD", help="the `pd` executable of another install")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--caches", type=Path, help="keeps the installs' cache directories here between runs")
    arguments = parser.parse_args()

    print_machine(arguments.model)
    measure_hashing(ModelFiles(arguments.model, cache_directory()).weights(), arguments.rounds)
    executables = {"this": Path(sys.executable).with_name("pd")}
    if arguments.against:
        executables["other"] = arguments.against
    with tempfile.TemporaryDirectory() as scratch:
        measure_starts(executables, arguments.model, arguments.rounds, arguments.caches or Path(scratch))


if __name__ == "__main__":
    main()
