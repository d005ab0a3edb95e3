"""Simulated nodes, with the real membership, roles, engine and scheduler, and the invariants on what they do."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np

from decode_node.role import DecodeRole
from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.scheduler import Scheduler, TokenBudget
from pd.node.membership import Membership
from pd.node.role import LoadedEngine, NodeContext
from prefill_node.role import PrefillRole
from tests.simulation import model
from tests.simulation.links import SimulatedConnection, SimulatedTransferServer
from tests.simulation.world import Process
from tests.support.routers import hello
from wire.messages import Accepted, Release, Reserved

POOL_TOKENS = 40


class Node(Process):
    """A prefill or decode node, by the start of its name. It steps its engine on the fake clock."""

    def __init__(self, cluster, name, ranks=1, page_tokens=4, slots=4, max_writers=8):
        super().__init__(cluster.world, f"{name}.{len(cluster.nodes)}")
        self.cluster = cluster
        self.id = name
        self.on_device = len(cluster.nodes) % 3 == 1
        self.connections = []
        self.step = None  # in flight
        self.lent_pages = 0  # to a test
        self._released = set()
        self._draining_ticks = 0
        cluster.nodes[self.name] = self

        self._layout = model.layout(page_tokens, ranks)
        self.pools = [np.zeros(POOL_TOKENS // page_tokens * self._layout.page_bytes, np.uint8) for _ in range(ranks)]
        self.loaded = self._load_engine(slots, max_writers)
        context = NodeContext(
            self.name, None, lambda: self.world.now, self._to_router, self._on_load_changed, self.pools
        )
        if name.startswith("decode"):
            self.role = DecodeRole(self.loaded, context, self._make_transfer_server)
            self.role.target = self.transfer_server.target
        else:
            self.role = PrefillRole(self.loaded, context, partial(SimulatedConnection, self))

        pool = self.loaded.engine.pool
        own = {"layout": self._layout, "pages_total": pool.total, "max_requests": slots, "target": self.role.target}
        node_hello = hello(name, incarnation=self.name, **own)
        self.membership = Membership(node_hello, self.role, pool, self._to_router)
        for router in cluster.routers:
            self.membership.add_router(router)
        self._change_is_due = False
        self.every(0.5, self._tick)
        self.after(0, self.membership.send_heartbeats)

    @property
    def is_free(self):
        return not (self.role.stats().requests or self.role.stats().pages_held)

    def receive(self, router, message):
        if isinstance(message, Release):
            self._released.add(message.attempt)
        had = self.role.attempts(router)
        self.membership.receive(router, message)
        assert not self._released & (set(self.role.attempts(router)) - set(had)), "work was taken after its Release"

    def die(self):
        super().die()
        for connection in self.connections:
            connection.end()

    def attempt_of(self, message):
        """Returns the attempt for which a writer of this node sends an Admit, or None for any other message."""
        return next((attempt for attempt, state in self._writer_states() if state.admit is message), None)

    def attempt_writing(self, link, tenancy_id):
        return next(attempt for attempt, state in self._writer_states() if state.writer_id[::2] == (tenancy_id, link))

    def check_reply(self, message, attempt):
        if isinstance(message, Accepted):
            assert attempt not in self._released, "a writer was admitted after its Release"

    def check_write(self, attempt, ranges):
        """Checks that a writer's bytes go only to pages that its attempt still holds."""
        pages = {offset // self._layout.page_bytes for piece in ranges for offset in (piece.start, piece.stop - 1)}
        lease = self.role.leases.get(attempt)
        assert lease and pages <= set(lease.sequence.pages), "a write landed outside its tenancy"
        self._check_owners(pages)

    def _writer_states(self):
        return ((attempt, writer.state) for attempt, job in self.role.jobs.items() for writer in job.writers)

    def _check_owners(self, written):
        """Checks that each held page belongs to a live sequence, and each written page to exactly one."""
        pool = self.loaded.engine.pool
        holders = self.role.leases if isinstance(self.role, DecodeRole) else self.role.jobs
        sequences = {holder.sequence for holder in holders.values()}
        # Only a sequence that was aborted during a step may hold pages without a lease or a job, until that step ends.
        sequences |= set(self.loaded.engine._scheduler._aborted_in_flight)
        owners = Counter(page for sequence in sequences for page in sequence.pages)
        assert len(owners) + self.lent_pages == pool.held, "a page is held by nobody, or used and not held"
        assert all(owners[page] == 1 for page in written), "a page that is written has two owners, or none"
        assert not written & set(pool.cached.values()), "a cached page is written"

    def _load_engine(self, slots, max_writers):
        size = self._layout.page_tokens
        scheduler = Scheduler(PagePool(POOL_TOKENS // size, size), TokenBudget(8, 4))
        engine = Engine(scheduler, model.Runner(self.pools, size), lambda: self.world.now)
        limits = {"vocabulary": 256, "max_length": POOL_TOKENS, "max_requests": slots, "max_writers": max_writers}
        memory = SimpleNamespace(on_device=self.on_device)
        return LoadedEngine(engine, None, memory, (), self._layout, "weights", "", exact=True, **limits)

    def _make_transfer_server(self, *arguments):
        self.transfer_server = SimulatedTransferServer(self, *arguments)
        return self.transfer_server

    def _to_router(self, name, message):
        if isinstance(message, Reserved):
            assert message.attempt not in self._released, "a lease was granted after its Release"
        router = self.cluster.routers[name]
        self.world.send(self, router, router.receive, self.name, message)

    def _on_load_changed(self):
        if not self._change_is_due:
            self._change_is_due = True
            self.after(0, self._schedule_and_report)

    def _schedule_and_report(self):
        self._change_is_due = False
        self._schedule()
        self.membership.send_heartbeats()

    def _schedule(self):
        if self.step is None:
            self.step = self.loaded.engine.schedule()
            self.role.on_step([])
            if self.step is not None:
                self.after(0.05 + 0.2 * self.world.rng.random(), self._commit, self.step)

    def _commit(self, step):
        if any(model.CRASHES in scheduled.tokens for scheduled in step.batch):
            self.cluster.restart(self)
            return
        size = self._layout.page_tokens
        positions = (
            (scheduled, position)
            for scheduled in step.batch
            for position in (scheduled.start, scheduled.start + len(scheduled.tokens) - 1)
        )
        self._check_owners({scheduled.pages[position // size] for scheduled, position in positions})
        step.execute()
        self.step = None

        engine = self.loaded.engine
        held = engine.pool.held
        self.role.on_step(engine.commit(step))
        if engine.pool.held < held:
            self._on_load_changed()
        self._schedule()

    def _tick(self):
        self.role.tick()
        self.membership.send_heartbeats()
        self._draining_ticks += self.membership.is_draining
        if self.membership.is_drained or self._draining_ticks > 8:
            self.membership.say_goodbye("it was drained", drained=True)
            self.cluster.restart(self)
