"""The two nodes of a handoff, cut down to their state machines and a transport. A pipe carries their messages."""

import contextlib
import random
import secrets
import time

import numpy as np

from tests.support.devices import fill
from tests.support.links import PROCESSES, SIZE, WAIT_S, Receiver, RemoteObject, Writer, midway, stop_this_process
from wire.codec import decode, encode
from wire.handoff.tenancy import (
    AllowWrites,
    ReplyToWriter,
    StartFence,
    Tenancies,
    TenancyCompleted,
    TenancyFreed,
    VerifySpan,
)
from wire.handoff.writer import SendMessage, WriterEnded, WriterStateMachine, WriteSpan
from wire.kv.layout import Layout, Plane
from wire.kv.plan import PageTable, RankPair, RankRoute, page_ranges, plan_copies, target_ranges
from wire.messages import Admit, WriterId
from wire.transports.base import LinkError

TOKENS, CHUNK_TOKENS = 200, 64
LAYERS, HEADS, HEAD_BYTES, PAGE_TOKENS = 4, 3, 128, 16
PLANES = tuple(
    Plane(name=name, layers=tuple(range(LAYERS)), dtype="bfloat16", heads=HEADS, head_bytes=HEAD_BYTES)
    for name in ("keys", "values")
)
LAYOUT = Layout(planes=PLANES, page_tokens=PAGE_TOKENS)
SOURCE_PAGES = (40, 2, 17, 9, 33, 5, 28, 11, 60, 0, 21, 50, 7)
TARGET_PAGES = (3, 70, 12, 44, 1, 30, 8, 55, 19, 26, 6, 38, 15)


def pool_holding(seed, pages):
    """A pool with one prompt's KV in these pages, laid out token by token without the copy plan."""
    pool = np.zeros(SIZE, np.uint8)
    shape = (len(PLANES), LAYERS, HEADS, PAGE_TOKENS, HEAD_BYTES)
    paged = pool[: 80 * np.prod(shape)].reshape(80, *shape)
    cache = np.random.default_rng(seed).integers(1, 256, (TOKENS, len(PLANES), LAYERS, HEADS, HEAD_BYTES), np.uint8)
    for token in range(TOKENS):
        paged[pages[token // PAGE_TOKENS], :, :, :, token % PAGE_TOKENS] = cache[token]
    return pool


class PrefillEnd(Writer):
    def __init__(self, options, control):
        super().__init__(options)
        self._control = control
        self._to_device = options.target != "host"

    def hand_off(self, endpoint, tenancy_id, seed, stop_midway):
        """Runs one writer to its end, and returns its error, if any."""
        fill(self.pool, pool_holding(seed, SOURCE_PAGES))
        writer_id = WriterId(tenancy_id, RankPair(0, 0), secrets.token_hex(16))
        self.connect(endpoint, writer_id.link)

        own = {"incarnation": "writer", "fingerprint": "print", "layout": LAYOUT, "on_device": self.pool.on_device}
        writer = WriterStateMachine(Admit(writer_id=writer_id, end_token=TOKENS, **own), random.Random(), 0)
        writer.on_link_ready(0)
        writer.on_computed(CHUNK_TOKENS)
        with midway(stop_this_process) if stop_midway else contextlib.nullcontext():
            while True:
                while not writer.effects:
                    writer.on_message(decode(self._control.recv_bytes()), 0)
                match writer.effects.popleft():
                    case SendMessage(message):
                        self._control.send_bytes(encode(message))
                    case WriteSpan(target, span):
                        self._write_span(writer, target, span)
                    case WriterEnded(error):
                        return error

    def _write_span(self, writer, target, span):
        copies = plan_copies(RankRoute(LAYOUT, LAYOUT, writer.writer_id.ranks), PageTable(SOURCE_PAGES), target, span)
        try:
            self.link.write(writer.writer_id.tenancy_id, copies)
        except LinkError as error:
            writer.on_write_failed(str(error))
        else:
            writer.on_written(self.pool.checksum(copies.source, peer_on_device=self._to_device), 0)
            writer.on_computed(min(span.end + CHUNK_TOKENS, TOKENS))


class DecodeEnd(Receiver):
    """A receiver with tenancies. Its clock stands still, unless a test ticks the tenancies."""

    def __init__(self, options):
        super().__init__(options)
        self.tenancies = Tenancies("life", "print", LAYOUT, slots=1, max_writers=4)
        self.spans_checked = 0
        self._options = options
        self._controls = []

    @contextlib.contextmanager
    def prefill(self, attempt, seed, stop_midway=False):
        """Reserves the target pages, and has a new process write them. Yields the tenancy and that process."""
        tenancy = self.tenancies.reserve(attempt, PageTable(TARGET_PAGES), TOKENS, now=0)
        ours, theirs = PROCESSES.Pipe()
        self._controls.append(ours)
        with theirs, RemoteObject(PrefillEnd, self._options, theirs) as far:
            far.start("hand_off", self.endpoint(), tenancy.id, seed, stop_midway)
            yield tenancy, far
            self._controls.remove(ours)
            ours.close()

    def run_until(self, condition):
        deadline = time.monotonic() + WAIT_S
        self.step()
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            self.step()

    def step(self):
        messages = [(index, decode(pipe.recv_bytes())) for index, pipe in enumerate(self._controls) if pipe.poll(0.01)]
        while not self.events.empty():
            event, link = self.events.get()
            if event == "up":
                self.tenancies.on_link_up(link)
            else:
                self.tenancies.on_link_down(link, 0)
        for index, message in messages:
            self.tenancies.on_message(bytes([index]), message, 0)
        while self.tenancies.effects:
            self._perform(self.tenancies.effects.popleft())

    def _perform(self, effect):
        match effect:
            case ReplyToWriter(peer, message):
                self._controls[peer[0]].send_bytes(encode(message))
            case AllowWrites(tenancy, writer_id):
                self.listener.allow(writer_id.link, tenancy.id, page_ranges(LAYOUT, tenancy.table))
            case VerifySpan():
                self.spans_checked += 1
                ranges = target_ranges(effect.route, effect.table, effect.span)
                found = self.pool.checksum(ranges, peer_on_device=effect.from_device)
                self.tenancies.on_span_verified(effect.tenancy_id, found == effect.checksum, 0)
            case StartFence(link):
                self.listener.fence(link)
            case TenancyCompleted(tenancy) | TenancyFreed(tenancy):
                self.listener.revoke(tenancy.id)
