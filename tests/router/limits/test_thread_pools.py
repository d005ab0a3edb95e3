"""The order in which a thread pool runs the work that waits for it."""

import asyncio
import threading

from router.limits.memory import MallocTrimmer
from router.limits.thread_pools import SizedThreadPools

MIB = 2**20


async def test_smaller_work_overtakes_larger_but_not_for_ever_and_cancelled_work_keeps_only_a_running_thread():
    pools, release, ran = SizedThreadPools(MallocTrimmer()), threading.Event(), []

    def submit(name, size, arrived_at):
        return asyncio.ensure_future(pools.run(size, lambda: (release.wait(30), ran.append(name)), arrived_at))

    running = submit("running", 8 * MIB, 0)
    waiting = [submit("large", 8 * MIB, 0), submit("small", MIB, 1), submit("small and late", MIB, 600)]
    cancelled = submit("cancelled", MIB, 0)
    await asyncio.sleep(0)
    running.cancel()
    cancelled.cancel()

    release.set()
    await asyncio.gather(*waiting)
    assert ran == ["running", "small", "large", "small and late"]
