"""`python -m tests.simulation FIRST END [PROCESSES]` runs the seeds from FIRST up to END."""

import gc
import logging
import multiprocessing
import sys
import traceback
from collections import Counter

from tests.simulation.cluster import gives_up_too_often, simulate


def run(seed):
    logging.disable()
    try:
        return simulate(seed)
    except Exception:
        print(f"seed {seed} failed:\n{traceback.format_exc(-4)}", flush=True)
        return Counter(failed_seeds=1)


if __name__ == "__main__":
    first, end, *processes = map(int, sys.argv[1:])
    gc.set_threshold(200_000)  # Each seed is one large cycle of objects.
    happened = Counter()
    with multiprocessing.Pool(*processes) as pool:
        for done, counts in enumerate(pool.imap_unordered(run, range(first, end), chunksize=50), 1):
            happened += counts
            if done % 5000 == 0 or done == end - first:
                print(f"{done:,} seeds:", ", ".join(f"{name} {count}" for name, count in happened.items()), flush=True)
    sys.exit(1 if happened["failed_seeds"] or gives_up_too_often(happened) else 0)
