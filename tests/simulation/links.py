"""Stand-ins for a node's I/O towards other nodes. A copy takes two steps, so a pause can fall inside it."""

from functools import partial

from pd.distributed.transfer_messages import Copied, Copy
from wire.handoff.tenancy import ReplyToWriter, StartFence, VerifySpan
from wire.kv.checksum import xxh3_checksum
from wire.kv.plan import plan_copies, target_ranges
from wire.messages import TransferTarget


def sum_of(pool, ranges, is_weighted):
    """Cheap stand-ins for the two kinds of checksum, which never agree with each other."""
    return xxh3_checksum(pool, ranges) ^ is_weighted


class SimulatedTransferServer:
    """Takes the place of a decode node's TransferServer."""

    def __init__(self, node, loaded, context, tenancies, apply_effects):
        self.node = node
        self.bytes_received = 0
        self.target = TransferTarget(
            control=node.name, key="", endpoints=(), layout=loaded.layout, on_device=node.on_device
        )
        self.links = {}
        self.tenancies = tenancies
        self._apply_effects = apply_effects
        self._current_attempt = None

    def _feed(self, event, *arguments):
        event(*arguments, self.node.world.now)
        self._apply_effects()

    def on_message(self, link, message, attempt):
        """Handles a writer's message. `attempt` is what that writer believes it is working for."""
        self._current_attempt = attempt
        self._feed(self.tenancies.on_message, link.encode(), message)

    def on_link_up(self, connection):
        self.links[connection.link_name] = connection
        self.tenancies.on_link_up(connection.link_name)

    def on_link_down(self, link):
        self._feed(self.tenancies.on_link_down, link)

    def perform(self, effect):
        world = self.node.world
        match effect:
            case ReplyToWriter(link, message):
                self.node.check_reply(message, self._current_attempt)
                connection = self.links[link.decode()]
                world.send(self.node, connection.node, connection.on_message, message)
            case VerifySpan():
                self.node.after(0.05 * world.rng.random(), self._verify, effect)
            case StartFence(link):
                self.links[link].fence()

    def revoke(self, tenancy_id):
        """Does nothing. As with shm and ucx, only the protocol keeps a writer inside its tenancy."""

    def _verify(self, verify):
        ranges = target_ranges(verify.route, verify.table, verify.span)
        self.bytes_received += int(ranges.lengths.sum())
        found = sum_of(self.node.pools[verify.rank], ranges, self.node.on_device or verify.from_device)
        self._feed(self.tenancies.on_span_verified, verify.tenancy_id, found == verify.checksum)


class SimulatedConnection:
    """Takes the place of a prefill node's DecodeConnection. It copies straight between the two nodes' arrays."""

    transport = "tcp"

    def __init__(self, node, target, ranks, pool, on_link, on_message):
        self.node = node
        self.link_name = f"{node.name}-link-{len(node.connections)}"
        self.error = None
        node.connections.append(self)

        self._world = node.world
        self._source = pool
        self._target = node.cluster.nodes[target.control].pools[ranks.target]
        self._on_message = on_message
        self._server = node.cluster.nodes[target.control].transfer_server
        self._can_be_cut = self._world.rng.random() < 0.5  # as tcp and ucx can, and shm cannot
        self._is_up = self._is_fenced = self._is_closed = False
        self.writes_in_flight = 0
        self._free_at = 0.0
        node.after(0.05 * self._world.rng.random(), self._connect, on_link)

    @property
    def is_linked(self):
        return self._is_up and self.error is None

    def send(self, message):
        if self._is_up:
            attempt = self.node.attempt_of(message)
            self._world.send(self.node, self._server.node, self._server.on_message, self.link_name, message, attempt)

    def on_message(self, message):
        if not self._is_closed:
            self._on_message(self, message)

    def write(self, command: Copy, on_done):
        attempt = self.node.attempt_writing(command.link, command.tenancy_id)
        copies = plan_copies(command.route, command.source, command.target, command.span)
        pieces = list(zip(copies.source.slices(), copies.target.slices(), strict=True))
        begin = max(self._free_at, self._world.now) + 0.05 * self._world.rng.random()
        self._free_at = begin + 0.4 * self._world.rng.random()
        if self._world.rng.random() < self._world.stalling:
            self._stall(attempt, begin)
        self.writes_in_flight += 1
        self.node.after(begin - self._world.now, self._copy, attempt, pieces[::2])
        summing = partial(sum_of, self._source, copies.source, self.node.on_device or command.to_device)
        self.node.after(
            self._free_at - self._world.now, self._finish, attempt, pieces[1::2] or pieces, summing, on_done
        )

    def probe(self):
        if self._is_up and not self.writes_in_flight and (self._is_fenced or not self._server.node.is_alive):
            self.error = self.error or "the link has ended"

    def fence(self):
        self._is_fenced = True
        self.node.cluster.on_fence()
        if self._can_be_cut:
            self._go_down()

    def close(self):
        assert not self.writes_in_flight
        self.end()

    def end(self):
        self._is_closed = True
        self._go_down()

    def _stall(self, attempt, begin):
        """In the middle of the copy, either its thread stands still or the whole process does."""
        seconds = self._world.rng.choice((2, 7, 16))
        self.node.cluster.on_stall(attempt)
        if self._world.rng.random() < 0.5:
            self._free_at += seconds
        else:
            self._world.at((begin + self._free_at) / 2, self.node.pause, seconds)

    def _go_down(self):
        self._server.node.after(self._world.rng.random() ** 3, self._server.on_link_down, self.link_name)

    def _connect(self, on_link):
        other = self._server.node
        if other.is_alive and not other.is_paused and not self._world.cut_off & {self.node, other}:
            self._is_up = True
            self._server.on_link_up(self)
        else:
            self.error = "no answer"
        on_link()

    def _copy(self, attempt, pieces):
        if (self._is_fenced and self._can_be_cut) or not self._server.node.is_alive:
            self.error = self.error or "the write failed"
            return
        self._server.node.check_write(attempt, [target for _, target in pieces])
        for source, target in pieces:
            self._target[target] = self._source[source]
            if self._world.rng.random() < self._world.corruption:
                self._target[target.start] ^= 1

    def _finish(self, attempt, pieces, summing, on_done):
        self._copy(attempt, pieces)
        self.writes_in_flight -= 1
        on_done(None if self.error else Copied(checksum=summing(), size=1, seconds=0.1))
