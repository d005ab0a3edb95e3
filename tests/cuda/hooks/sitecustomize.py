"""Loaded by a cluster's processes under Triton's interpreter, which can run only one kernel at a time."""

import os
import threading

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime.interpreter import InterpretedFunction

    def run(*arguments, original=InterpretedFunction.run, lock=threading.Lock(), **options):  # noqa: B008
        with lock:
            return original(*arguments, **options)

    InterpretedFunction.run = run

if fault := os.environ.get("PLANTED_ON_RANK_1"):
    import pd.node.self_test
    from tests.cuda import faulty_kernels

    def check_rank(worker, report, original=pd.node.self_test.check_rank):
        if worker.tp.rank == 1:
            getattr(faulty_kernels, fault)(setattr)
        return original(worker, report)

    pd.node.self_test.check_rank = check_rank
