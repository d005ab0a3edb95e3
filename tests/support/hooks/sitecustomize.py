"""Loaded by the processes of a cluster with traps. tests/support/traps.py is the other end."""

import json
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from decode_node.transfer import KVReceiver
from pd.core.engine import Step
from pd.distributed.channel import RankChannel
from pd.distributed.messages import Forward
from pd.distributed.transfer_messages import Grant
from pd.models.parallel import TPGroup
from wire.kv.plan import Ranges

FOLDER = Path(os.environ["TRAPS"])
CRASHES, RAISES, RAISES_ON_RANK_1 = ([7, 7, 7, 7, last] for last in (1, 2, 3))


def spring(name):
    """The first thread to come by a trap that is set waits there until the test lets it go."""
    held = FOLDER / f"{name}.{os.getpid()}"
    try:
        (FOLDER / name).rename(held)
    except FileNotFoundError:
        return False
    while held.exists():
        time.sleep(0.005)
    return True


def without_penalties(history):
    neutral = {"frequency_penalty": 0, "repetition_penalty": 1}
    return history and replace(history, sampling=history.sampling.model_copy(update=neutral))


def follow_script(work, tokens):
    """The script has the token for some positions."""
    script = json.loads((FOLDER / "script").read_text()) if (FOLDER / "script").exists() else {}
    positions = [str(piece.start + index + 1) for piece in work for index in piece.samplings]
    return [
        token.model_copy(update={"id": script.get(at, token.id)}) for at, token in zip(positions, tokens, strict=True)
    ]


def launch(step, original=Step.launch):
    for work in step.batch:
        spring(f"step at {work.start}")
        spring(f"step in the {work.start // 100 * 100}s")  # Accepted guesses jump over positions.
    runner = step.runner

    def run(work):
        if any(piece.tokens[:5] == CRASHES for piece in work):
            os.abort()
        if any(piece.tokens[:5] == RAISES for piece in work):
            raise ArithmeticError("planted")
        if (FOLDER / "ignore penalties").exists():
            work = [replace(piece, history=without_penalties(piece.logits_context)) for piece in work]
        return follow_script(work, runner(work))

    step.runner = run
    original(step)


def slices(ranges, original=Ranges.slices):
    for piece in original(ranges):
        middle = (piece.start + piece.stop) // 2
        yield slice(piece.start, middle)
        if threading.current_thread().name.startswith("copy"):
            spring("copy")
            spring(f"copy in {os.getpid()}")
        yield slice(middle, piece.stop)


def checksum(inlet, ranges, from_device, original=KVReceiver._checksum):
    spring("checksum")
    if spring("damage") or spring(f"damage on rank {inlet._pool.rank}"):
        inlet._pool.memory.bytes[ranges.offsets[0]] ^= 1
    return original(inlet, ranges, from_device)


def take(line, letter, original=RankChannel.on_envelope):
    """Rank 1 learns of each pass here."""
    if isinstance(letter.body, Forward):
        is_doomed = any(piece.tokens[:5] == RAISES_ON_RANK_1 for piece in letter.body.pieces)
        sums_left[:] = [True, False] if is_doomed else []
    if isinstance(letter.body, Grant):
        spring("grant on rank 1")
    original(line, letter)


def add(ranks, part, total, original=TPGroup._add):
    spring(f"sum on rank {ranks.rank}")
    if sums_left and not sums_left.pop(0):
        raise ArithmeticError("planted between two collectives")
    original(ranks, part, total)


# These imports load torch, which the other tests' routers and supervisors can do without.
if (FOLDER / "free guesses").exists():
    from tests.support.prices import make_drafting_free

    make_drafting_free()
if (FOLDER / "free restoring").exists():
    from tests.support.prices import make_restoring_free

    make_restoring_free()

sums_left = []
Step.launch, Ranges.slices, KVReceiver._checksum, RankChannel.on_envelope, TPGroup._add = (
    launch,
    slices,
    checksum,
    take,
    add,
)
