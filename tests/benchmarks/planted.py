"""Cases that fail in each way. `python -m tests.benchmarks.planted` runs the GPU benchmark with two of them in it."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.groups import list_groups
from benchmarks.gpu.results import Outcome
from benchmarks.gpu.runner import Case

PLANTED_GROUP = "moe operations"


def tell_process():
    return Outcome("fine", {"pid": os.getpid()})


def raise_error():
    raise ValueError("planted\nand a second line")


def crash():
    os.kill(os.getpid(), signal.SIGTERM)


def hang():
    time.sleep(600)


def break_context():
    """Returns normally, as a kernel's launch does, and leaves torch as an illegal memory access would."""

    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = synchronize
    return tell_process()


def start_child():
    return Outcome("started", {"pid": subprocess.Popen(["sleep", "600"]).pid})


def cases_of(*measures):
    for index, measure in enumerate(measures):
        yield Case(str(index), measure)


def failing_set_up(fault):
    fault()
    yield Case("never", tell_process)


def prepared_cases(preparation):
    """The last case reports how often its process has completed the preparation."""
    completed = []
    yield Case("prepare", lambda: completed.append(preparation()) or tell_process(), is_preparation=True)
    yield Case("crash", crash)
    yield Case("use", lambda: Outcome("fine", {"completed": len(completed)}))


def with_faults(cases):
    for index, case in enumerate(cases()):
        if index == 3:
            yield Case("planted error", raise_error)
            yield Case("planted crash", crash)
        yield case


def planted_groups(*arguments):
    return [
        replace(group, cases=partial(with_faults, group.cases)) if group.name == PLANTED_GROUP else group
        for group in list_groups(*arguments)
    ]


if __name__ == "__main__":
    command.list_groups = planted_groups
    sys.exit(command.main())
