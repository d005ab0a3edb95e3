"""Installs a handler for each fault point, in every process of a cluster that has traps.

Python imports this module at start-up, because tests/support/traps.py puts it on the path. A test and the handlers
talk through files in the directory that the variable TRAPS names. The test sets a trap by creating a file of its name:

- `step at N` and `step in the N00s`: before a step in which a sequence starts at that position.
- `copy` and `copy in PID`: in the middle of a KV copy.
- `checksum`: before a decode rank verifies a span. `damage` and `damage on rank N` then also flip one of its bits.
- `grant on rank 1`: before rank 1 allows a writer.
- `sum on rank N`: before an all-reduce.

The files `script`, `ignore penalties`, `free drafting` and `free restoring` are no traps: they change how a node acts.
"""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

from pd.distributed.messages import Forward
from pd.distributed.transfer_messages import Grant
from wire.fault_points import install_handler

DIRECTORY = Path(os.environ["TRAPS"])
CRASHES, RAISES, RAISES_ON_RANK_1 = ([7, 7, 7, 7, last] for last in (1, 2, 3))

all_reduce_failures = []
"""For each of this forward pass's next all-reduces, whether it raises."""


def spring(name):
    """Returns whether the trap was set. The first thread to reach a set trap waits until the test releases it."""
    held = DIRECTORY / f"{name}.{os.getpid()}"
    try:
        (DIRECTORY / name).rename(held)
    except FileNotFoundError:
        return False
    while held.exists():
        time.sleep(0.005)
    return True


def without_penalties(scheduled):
    context = scheduled.logits_context
    if context is None:
        return scheduled
    sampling = context.sampling.model_copy(update={"frequency_penalty": 0, "repetition_penalty": 1})
    return replace(scheduled, logits_context=replace(context, sampling=sampling))


def follow_script(batch, tokens):
    """Replaces the sampled tokens at the positions that the file `script` lists."""
    script = json.loads((DIRECTORY / "script").read_text()) if (DIRECTORY / "script").exists() else {}
    positions = [str(scheduled.start + index + 1) for scheduled in batch for index in scheduled.samplings]
    return [token._replace(id=script.get(at, token.id)) for at, token in zip(positions, tokens, strict=True)]


def before_step(step):
    for scheduled in step.batch:
        spring(f"step at {scheduled.start}")
        spring(f"step in the {scheduled.start // 100 * 100}s")  # Accepted draft tokens jump over positions.
    runner = step.runner

    def run_with_faults(batch):
        if any(scheduled.tokens[:5] == CRASHES for scheduled in batch):
            os.abort()
        if any(scheduled.tokens[:5] == RAISES for scheduled in batch):
            raise ArithmeticError("planted")
        if (DIRECTORY / "ignore penalties").exists():
            batch = [without_penalties(scheduled) for scheduled in batch]
        return follow_script(batch, runner(batch))

    step.runner = run_with_faults


def halve_each_slice(slices):
    """Puts the traps between a range's two halves, so that even a copy of one range can be held midway."""
    for piece in slices:
        middle = (piece.start + piece.stop) // 2
        yield slice(piece.start, middle)
        spring("copy")
        spring(f"copy in {os.getpid()}")
        yield slice(middle, piece.stop)


def before_checksum(span):
    rank, memory, ranges = span
    spring("checksum")
    if spring("damage") or spring(f"damage on rank {rank}"):
        memory.bytes[ranges.offsets[0]] ^= 1


def before_rank_message(message):
    """Rank 1 learns of each forward pass and of each writer here."""
    if isinstance(message, Forward):
        is_doomed = any(list(tokens[:5]) == RAISES_ON_RANK_1 for tokens in message.batch.tokens)
        all_reduce_failures[:] = [False, True] if is_doomed else []
    if isinstance(message, Grant):
        spring("grant on rank 1")


def before_all_reduce(rank):
    spring(f"sum on rank {rank}")
    if all_reduce_failures and all_reduce_failures.pop(0):
        raise ArithmeticError("planted between two collectives")


install_handler("step.execute", before_step)
install_handler("link.write", halve_each_slice)
install_handler("kv.checksum", before_checksum)
install_handler("rank.message", before_rank_message)
install_handler("rank.all_reduce", before_all_reduce)

# These imports load torch, which the other tests' routers and supervisors can do without.
if (DIRECTORY / "free drafting").exists():
    from tests.support.prices import make_drafting_free

    make_drafting_free()
if (DIRECTORY / "free restoring").exists():
    from tests.support.prices import make_restoring_free

    make_restoring_free()
