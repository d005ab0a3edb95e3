"""Routers with the real dispatcher, clients that check their replies, and one seed's story."""

from collections import Counter
from unittest.mock import patch

from pd.config.settings import RoutingSettings
from router.cluster.control_plane import ControlPlane
from router.cluster.request import Generated, Request
from router.errors import RequestError
from tests.simulation import model
from tests.simulation.nodes import Node
from tests.simulation.world import Process, World
from wire.control import Delivery
from wire.messages import SamplingParams

SETTINGS = [RoutingSettings(local_prefill_below=below, queue_timeout=30) for below in (0, 0, 3)]
SETTINGS.append(RoutingSettings(local_prefill_below=0, queue_timeout=30, max_queue=2))
STORM_S = 3.0
GIVING_UP = ("attempts_failed", "no_decode_node", "pool_full", "prompt_crashes_nodes")
LENGTHS = (1, 6, 9, 9, 9, 21)  # few, so that a stale writer's transfer often looks like a live one


class Router(Process):
    def __init__(self, cluster, name, settings):
        super().__init__(cluster.world, name)
        self.cluster = cluster
        self.control_plane = ControlPlane(settings, "config", self._to_node)
        self.every(0.5, lambda: self.control_plane.tick(self.world.now))

    @property
    def is_free(self):
        dispatcher = self.control_plane.dispatcher
        return dispatcher.is_idle and dispatcher.admission.free_capacity == self.cluster.settings.max_queue

    def receive(self, node, message):
        self.control_plane.receive(node.encode(), message, self.world.now)

    def submit(self, clients):
        """Submits the clients' requests as one list."""
        dispatcher = self.control_plane.dispatcher
        limit = max(dispatcher.queued, self.cluster.settings.max_queue)
        dispatcher.submit_group([client.request for client in clients], self.world.now)
        assert dispatcher.queued <= limit, "an arrival took the queue past its limit"
        assert len({client.ending for client in clients}) == 1, "a list was refused in part"

    def _to_node(self, peer, message):
        node = self.cluster.nodes[peer.decode()]
        if not node.is_alive and node not in self.world.cut_off:
            return Delivery.DISCONNECTED
        self.world.send(self, node, node.receive, self.name, message)
        return Delivery.QUEUED


class Client:
    """Sends one request, and checks every token against the reply that is worked out without a cache."""

    def __init__(self, router, prompt, max_tokens, reads_after_s=0, is_submitted=True):
        self.prompt = prompt
        self._reads_after_s = reads_after_s
        self.router = router
        self.tokens = []
        self.ending = None
        self._expected = model.answer(prompt, max_tokens)
        name = f"request-{len(router.cluster.clients)}"
        self.request = Request(name, tuple(prompt), SamplingParams(seed=0, max_tokens=max_tokens), False, self._take)
        router.cluster.clients.append(self)
        if is_submitted:
            router.after(0, router.submit, [self])

    @property
    def outcome(self):
        return self.ending or (None if self.router.is_alive else "router died")

    def hang_up(self):
        self.ending = self.ending or "hung up"
        self.router.control_plane.dispatcher.cancel(self.request)

    def _take(self, event):
        assert self.ending is None, "a request went on after its end"
        if isinstance(event, RequestError):
            assert event.code != "engine_error" or model.RAISES in self.request.prompt, "a bystander failed"
            is_doomed = model.CRASHES in self.prompt and event.code != "engine_error"
            self.ending = "poison refused" if is_doomed else event.code
            if "has no room" in event.message:  # The queue's limit is no bad luck, and does not count as giving up.
                self.ending = "queue full"
        elif isinstance(event, Generated):
            self.tokens += event.tokens
            assert self.tokens == self._expected[: len(self.tokens)], "a token is wrong"
            assert (event.finish is not None) == (self.tokens == self._expected), "the reply ends in the wrong place"
            self.ending = "answered" if event.finish else None
            self.router.after(self._reads_after_s, self._read, len(event.tokens))

    def _read(self, tokens):
        self.router.control_plane.dispatcher.was_read(self.request, tokens, self.router.world.now)


class Cluster:
    def __init__(self, seed, routers=1, settings=SETTINGS[0]):
        self.world = World(seed)
        self.settings = settings
        self.nodes = {}  # every incarnation
        self.clients = []
        self.routers = {name: Router(self, name, settings) for name in (f"router-{n}" for n in range(routers))}
        self._options = {}
        self._restarting = 0

    @property
    def living(self):
        return [node for node in self.nodes.values() if node.is_alive]

    @property
    def is_at_rest(self):
        processes = [*self.living, *self.routers.values()]
        return (
            all(client.outcome for client in self.clients)
            and not self._restarting
            and not self.world.cut_off
            and not any(process.is_paused for process in processes)
            and all(node.is_free and not node.membership.is_draining for node in self.living)
            and all(router.is_free for router in self.routers.values())
        )

    @property
    def hints_agree(self):
        """Whether every router has exactly the page hashes of every living node."""
        for router in self.routers.values():
            for node in self.living:
                member = router.control_plane.registry.nodes.get(node.name.encode())
                if member is None or member.prefixes != set(node.loaded.engine.pool.cached):
                    return False
        return True

    def start(self, name, **options):
        self._options[name] = options
        return Node(self, name, **options)

    def restart(self, process):
        def revive():
            self._restarting -= 1
            if isinstance(process, Router):
                self.routers[process.name] = Router(self, process.name, self.settings)
            else:
                self.start(process.id, **self._options[process.id])

        if process.is_alive:
            process.die()
            self._restarting += 1
            self.world.at(self.world.now + 3 * self.world.rng.random(), revive)

    def on_stall(self, attempt):
        """Makes half of the clients whose transfer stalls hang up, which is what leads to a fence."""
        client = self.clients[int(attempt.request.removeprefix("request-"))]
        if self.world.rng.random() < 0.5:
            client.router.after(self.world.rng.random(), client.hang_up)

    def on_fence(self):
        self.world.at(self.world.now, _arrive, self)

    def settle(self):
        """Runs until every request has ended and everything is free."""
        deadline = self.world.now + 120
        while not self.is_at_rest:
            assert self.world.now < deadline, "a request did not end, or something was not given back"
            self.world.run_for(0.5)


def _arrive(cluster):
    rng = cluster.world.rng
    prompt = [rng.randrange(2)] * rng.choice((0, 4, 8)) + rng.choices(range(model.RAISES), k=21)
    prompt = prompt[: rng.choice(LENGTHS)]
    if cluster.clients and rng.random() < 0.2:
        prompt = rng.choice(cluster.clients).prompt
    elif rng.random() < 0.05:
        prompt[rng.randrange(len(prompt))] = model.RAISES if rng.random() < 0.8 else model.CRASHES

    router = rng.choice(list(cluster.routers.values()))
    clients = [
        Client(router, prompt, rng.choice((1, 3, 6, 14)), reads_after_s=rng.choice((0, 0, 0, 2)), is_submitted=False)
        for _ in range(3 if rng.random() < 0.1 else 1)
    ]
    router.after(0, router.submit, clients)
    if rng.random() < 0.3:
        router.after(rng.choice((0.1, 1)) * rng.random(), clients[0].hang_up)


def _disturb(cluster):
    world = cluster.world
    rng = world.rng
    victim = rng.choice([*cluster.living, *cluster.living, *cluster.routers.values()])
    seconds = rng.choice((0.5, 2, 2, 7, 10, 20))
    match rng.choice(("crash", "pause", "pause", "cut off", "drain")):
        case "crash":
            cluster.restart(victim)
        case "pause":
            victim.pause(seconds)
        case "cut off":
            world.cut_off.add(victim)
            world.at(world.now + seconds, world.cut_off.discard, victim)
        case "drain" if isinstance(victim, Node):
            victim.after(0, victim.membership.drain)


def gives_up_too_often(happened):
    """Under enough bad luck an innocent request may fail, with a true error. That must stay rare."""
    return sum(happened[code] for code in GIVING_UP) > happened["answered"] / 200


@patch("router.cluster.dispatcher.MAX_UNREAD_TOKENS", 4)
@patch("pd.node.hints.MAX_HINTS", 4)
def simulate(seed):
    """Raises AssertionError if an invariant breaks. Returns a count of what happened."""
    shape = World(f"shape {seed}").rng
    cluster = Cluster(seed, routers=shape.choice((1, 2)), settings=shape.choice(SETTINGS))
    world = cluster.world
    for index in range(shape.choice((1, 2))):
        sizes = {"slots": shape.choice((1, 2, 4)), "max_writers": shape.choice((2, 8))}
        cluster.start(f"decode-{index}", ranks=shape.choice((1, 1, 2)), **sizes)
    for index in range(shape.choice((1, 1, 2))):
        sizes = {
            "ranks": shape.choice((1, 1, 2)),
            "page_tokens": shape.choice((2, 4, 8)),
            "slots": shape.choice((1, 4)),
        }
        cluster.start(f"prefill-{index}", **sizes)

    world.loss, world.duplication, world.straying, world.corruption = shape.choices((0, 0, 0.01, 0.08), k=4)
    world.stalling = shape.choice((0, 0, 0.2))
    for action, count in ((_arrive, 6), (_disturb, shape.randrange(4))):
        for _ in range(count):
            world.at(0.1 + STORM_S * shape.random(), action, cluster)
    world.run_for(STORM_S + 0.1)
    world.loss = world.duplication = world.straying = world.corruption = world.stalling = 0
    cluster.settle()

    happened = Counter(client.outcome for client in cluster.clients)
    last = Client(cluster.routers["router-0"], shape.choices(range(model.RAISES), k=9), 2)
    cluster.settle()
    assert last.outcome == "answered", "the cluster did not recover"
    deadline = world.now + 10
    while not cluster.hints_agree:
        assert world.now < deadline, "a router's prefix hints stay wrong"
        world.run_for(0.5)

    for load in (node.role.stats() for node in cluster.nodes.values()):
        happened.update(load.rejections, preemptions=load.preemptions, fences=load.fences)
        happened.update(bad_checksums=load.bad_checksums)
    return happened
