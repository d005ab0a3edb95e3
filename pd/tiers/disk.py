"""The folder as the engine's thread sees it: an index under a cap, and jobs that other threads do. It never waits."""

import logging
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from pd.tiers.copier import Bytes
from pd.tiers.folder import DiskDirectory, PageFile
from pd.tiers.rate import BandwidthEstimator

BLOCK_BYTES = 4096
MAX_READS = 4
STALL_S = 2.0
"""Once a job has taken this long, nothing waits for the disk until that job ends."""

RETRY_S = 30.0
"""After a write has failed, the folder does not grow for this long."""

log = logging.getLogger(__name__)


def on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES


@dataclass(eq=False)
class DiskJob:
    """Its thread fills it in. Nobody looks before `future` is done."""

    began_at: float
    files: dict[bytes, PageFile]  # those to read, or those written
    pages: dict[bytes, Bytes]  # those read, or those to write
    seconds: float = 0.0
    future: Future[None] = field(init=False)
    has_ended: bool = False  # for the engine's thread


class DiskTier:
    def __init__(
        self,
        directory: DiskDirectory,
        cap_bytes: int,
        events: Counter[str],
        now: Callable[[], float] = time.monotonic,
        threads: tuple[Executor, Executor] | None = None,
    ) -> None:
        self.directory = directory
        self.files: OrderedDict[bytes, PageFile] = OrderedDict()  # oldest first
        self.read_rate = BandwidthEstimator(now)
        self.writing: DiskJob | None = None
        self.on_loss: Callable[[bytes], None] = lambda key: None
        self.wake: Callable[[], object] = lambda: None
        """Called on another thread when a job is done."""

        self._cap_bytes = self._full_bytes = cap_bytes
        self._used_bytes = 0
        self._events = events
        self._now = now
        self._reader, self._writer = threads or (ThreadPoolExecutor(1, "read"), ThreadPoolExecutor(1, "write"))
        self._reads: list[DiskJob] = []
        self._unwanted: list[str] = []
        self._failed_at = -math.inf
        self._warned_at = -math.inf

    @property
    def room_bytes(self) -> int:
        """What the folder may hold now."""
        return self._full_bytes if self._now() - self._failed_at < RETRY_S else self._cap_bytes

    @property
    def is_stalled(self) -> bool:
        late = (job for job in (self.writing, *self._reads) if job and self._now() - job.began_at >= STALL_S)
        return not all(job.future.done() for job in late)

    def write(self, pages: dict[bytes, Bytes]) -> None:
        """They must fit `room_bytes`. The oldest files make way, and so do those that were discarded."""
        assert self.writing is None
        needed = sum(on_disk(data.size) for data in pages.values())
        while pages and self.files and self._used_bytes + needed > self.room_bytes:
            self._lose(next(iter(self.files)), "offload_dropped")
        if pages or self._unwanted:
            unwanted, self._unwanted = self._unwanted, []
            self.writing = self._start(self._writer, partial(self._write, unwanted), {}, pages)

    def end_write(self) -> DiskJob | None:
        """The write that has just ended, if one has. Its files are now in the index."""
        job = self.writing
        if job is None or not job.future.done():
            return None

        self.writing = None
        self.files.update(job.files)
        self._used_bytes += sum(on_disk(file.size) for file in job.files.values())
        self._events["offload_written"] += len(job.files)
        if error := job.future.exception():
            self._failed_at, self._full_bytes = self._now(), self._used_bytes
            self._events["offload_write_errors"] += 1
            self._warn("write to", error)
        return job

    def read(self, keys: list[bytes]) -> DiskJob | None:
        """None while too many are under way. A read stops at the first file that fails."""
        if len(self._reads) >= MAX_READS:
            return None
        self._reads.append(self._start(self._reader, self._read, {key: self.files[key] for key in keys}, {}))
        return self._reads[-1]

    def end_reads(self) -> None:
        for job in [job for job in self._reads if job.future.done()]:
            self._reads.remove(job)
            job.has_ended = True
            if job.pages:
                self.read_rate.add(sum(data.size for data in job.pages.values()), job.seconds)
            if error := job.future.exception():
                key = next(key for key in job.files if key not in job.pages)
                if self.files.get(key) is job.files[key]:  # Else it was removed on purpose.
                    self._lose(key, "offload_read_errors")
                    self._warn("read from", error)

    def discard(self, key: bytes) -> None:
        file = self.files.pop(key)
        self._used_bytes -= on_disk(file.size)
        self._unwanted.append(file.name)

    def close(self) -> Future[None]:
        """Removes the folder, after the write that is under way."""
        return self._writer.submit(self.directory.close)

    def _lose(self, key: bytes, event: str) -> None:
        self.discard(key)
        self._events[event] += 1
        self.on_loss(key)

    def _warn(self, verb: str, error: BaseException) -> None:
        if self._now() - self._warned_at >= RETRY_S:
            self._warned_at = self._now()
            log.warning("could not %s %s, so some pages will be computed again: %s", verb, self.directory.path, error)

    def _start(
        self, thread: Executor, work: Callable[[DiskJob], None], files: dict[bytes, PageFile], pages: dict[bytes, Bytes]
    ) -> DiskJob:
        job = DiskJob(self._now(), files, pages)
        job.future = thread.submit(work, job)
        job.future.add_done_callback(lambda _: self.wake())
        return job

    def _write(self, unwanted: list[str], job: DiskJob) -> None:
        self.directory.remove(unwanted)
        for key, data in job.pages.items():
            job.files[key] = self.directory.write(key, data)

    def _read(self, job: DiskJob) -> None:
        began_at = self._now()
        for key, file in job.files.items():
            job.pages[key] = self.directory.read(key, file)
            job.seconds = self._now() - began_at
