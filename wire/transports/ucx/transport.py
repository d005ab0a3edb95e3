"""Over RDMA: the writer's NIC puts bytes straight into the receiver's pool, through UCX.

A TCP socket sets each link up, and its end is the link's end. Each end of a link has a UCP context and worker of
its own. To fence, the receiver destroys both along with the registration, which leaves nothing to write through.
"""

import contextlib
import logging
import select
import socket
import struct
import time
from collections.abc import Callable

from wire.kv.memory import DevicePool, Memory, MemoryKind, PoolMemory, StagingBuffer
from wire.kv.plan import Copies, Ranges
from wire.messages import Endpoint, TenancyId
from wire.transports.base import (
    Binding,
    Link,
    LinkError,
    LinkEvents,
    LinkListener,
    Transport,
    TransportOptions,
    TransportUnavailable,
)
from wire.transports.socket_links import OK, STALL_S, SocketLink, SocketListener, as_link_error, read_ok, require_inside
from wire.transports.sockets import is_loopback, listen_on, read_exactly, split_address
from wire.transports.ucx import bindings as libucp
from wire.transports.ucx.devices import (
    TCP_LANE_IS_LOCAL,
    UcxDevices,
    UcxLane,
    choose_devices,
    memlock_shortage,
    rdma_ports,
)
from wire.transports.ucx.receiver_process import UcxReceiverProcess
from wire.transports.ucx.setup import accept_pool, offer_pool
from wire.transports.ucx.worker import MemoryRegistration, UcpWorker

FLUSH_PIECES = 1024
FLUSH_BYTES = 64 * 2**20
"""A writer waits for what it has started once that reaches either bound."""

_NOTICE = struct.Struct("<?QQ")  # whether a write starts or has ended, slot, generation

log = logging.getLogger(__name__)


class UcxLink(SocketLink):
    def __init__(self, ucx: "UcxTransport", source: Memory, endpoint: Endpoint, key: str, name: str) -> None:
        self._ucx = ucx
        self._pool = source
        self._stage: StagingBuffer | None = None
        self._held = contextlib.ExitStack()
        super().__init__("ucx", socket.AF_INET, split_address(endpoint.address), key, name)

    def _set_up(self, name: str, deadline: float) -> None:
        try:
            worker, self._source = self._register(self._pool)
        except LinkError as error:
            if not isinstance(self._pool, DevicePool):
                raise
            log.warning("KV will leave the GPU through the host's memory: %s", error)
            self._held.close()
            self._stage = self._pool.new_staging_buffer()
            worker, self._source = self._register(self._stage)
        self._target = accept_pool(worker, self._socket, name, deadline)

    def _register(self, memory: Memory) -> tuple[UcpWorker, MemoryRegistration]:
        worker = self._ucx.worker_for(self._socket.getsockname()[0], memory)
        self._held.callback(worker.close)
        return worker, worker.register(memory)

    def _write(self, ticket: TenancyId, copies: Copies) -> None:
        require_inside(copies, self._pool.size, self._target.size)
        self._give_notice(ticket, starts=True)
        if stage := self._stage:
            for source, target in zip(copies.source.split(stage.size), copies.target.split(stage.size), strict=True):
                stage.copy_from_pool(source)
                self._put(Copies(source.packed(), target))
        else:
            self._pool.attach_thread()
            self._put(copies)
        self._give_notice(ticket, starts=False)

    def _put(self, copies: Copies) -> None:
        remote, pieces, size = self._target.endpoint, 0, 0
        for source, target in zip(copies.source.slices(), copies.target.slices(), strict=True):
            if pieces >= FLUSH_PIECES or size >= FLUSH_BYTES:
                remote.flush(self._socket, time.monotonic() + STALL_S)
                pieces = size = 0
            remote.put(self._source, source, self._target.address + target.start, self._target.key)
            pieces += 1
            size += source.stop - source.start
        remote.flush(self._socket, time.monotonic() + STALL_S)

    def _give_notice(self, ticket: TenancyId, *, starts: bool) -> None:
        if self._ucx.lane is UcxLane.TCP:
            self._socket.sendall(_NOTICE.pack(starts, ticket.slot, ticket.generation))
            read_ok(self._socket, time.monotonic() + STALL_S)

    def close(self) -> None:
        self._held.close()
        super().close()


class UcxListener(SocketListener):
    def __init__(self, ucx: "UcxTransport", pool: Memory, binding: Binding, key: str, events: LinkEvents) -> None:
        self._ucx = ucx
        self._pool = pool
        self._writing: dict[UcxReceiverProcess, tuple[int, int]] = {}  # the slot and generation of each write under way
        server, address = listen_on(binding, UcxTransport.port_offset)
        super().__init__(server, "ucx", address, key, events)

    def allow(self, link: str, ticket: TenancyId, extent: Ranges) -> None:
        """A writer that has the remote key can write anywhere."""

    def revoke(self, ticket: TenancyId) -> None:
        """On the tcp lane, what a failed write left in socket buffers outlives its writer's promise to stop."""
        for deputy, tenancy in self._writing.copy().items():
            if tenancy == (ticket.slot, ticket.generation):
                deputy.stop()

    def fence(self, link: str) -> None:
        self._shut_down(link, socket.SHUT_RDWR)

    def _serve(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        serve = self._serve_verbs if self._ucx.lane is UcxLane.VERBS else self._serve_tcp_lane
        serve(connection, link, deadline, confirm)

    def _serve_verbs(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        with contextlib.closing(self._ucx.worker_for(connection.getsockname()[0], self._pool)) as worker:
            offer_pool(worker, self._pool, connection, link, deadline)
            confirm()
            while not worker.wait(connection, None):  # The NIC lands the bytes, so this sleeps through writes.
                pass

    def _serve_tcp_lane(
        self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]
    ) -> None:
        assert isinstance(self._pool, PoolMemory) and self._pool.descriptor is not None
        (interface,) = self._ucx.devices_for(connection.getsockname()[0]).names
        deputy = UcxReceiverProcess(
            self._ucx.options.libucp, interface, self._pool.descriptor, connection, link, deadline
        )
        try:
            read_ok(deputy.channel, deadline, "the deputy")
            confirm()
            self._take_notices(connection, deputy)
        finally:
            deputy.close()
            self._writing.pop(deputy, None)

    def _take_notices(self, connection: socket.socket, deputy: UcxReceiverProcess) -> None:
        watched = select.poll()
        watched.register(connection, select.POLLIN)
        watched.register(deputy.channel, select.POLLIN)
        while connection.fileno() in dict(watched.poll()):
            starts, slot, generation = _NOTICE.unpack(read_exactly(connection, _NOTICE.size))
            if starts:
                self._writing[deputy] = (slot, generation)
            else:
                self._writing.pop(deputy, None)
            connection.sendall(OK)
        raise LinkError("its deputy was stopped or has died")


class UcxTransport(Transport):
    name = "ucx"
    port_offset = 2

    def __init__(self, options: TransportOptions) -> None:
        super().__init__(options)
        self._devices = choose_devices(options)
        self._library = libucp.load(options.libucp)
        self.lane = self._devices.lane
        if self.lane is UcxLane.TCP and rdma_ports():
            log.warning("--nic %s is no RDMA device, so ucx runs over TCP", options.nic)
        try:
            self.start_worker("127.0.0.1", 0 if options.on_device else options.pool_bytes).close()
        except LinkError as error:
            raise TransportUnavailable(f"the ucx transport cannot start: {error}") from error

    def devices_for(self, local_address: str) -> UcxDevices:
        """Raises LinkError if a link from this address would take the tcp lane off loopback."""
        if self.lane is UcxLane.TCP and not is_loopback(local_address):
            raise LinkError(f"the peer is on another host, and {TCP_LANE_IS_LOCAL}")
        return self._devices

    def start_worker(self, local_address: str, locked_bytes: int, kind: MemoryKind = "host") -> UcpWorker:
        if self.lane is UcxLane.VERBS and (shortage := memlock_shortage(locked_bytes)):
            raise LinkError(shortage)
        return UcpWorker(self._library, self.devices_for(local_address), kind)

    def worker_for(self, local_address: str, memory: Memory) -> UcpWorker:
        memory.attach_thread()
        return self.start_worker(local_address, 0 if memory.on_device else memory.size, memory.kind)

    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        if pool.on_device:
            try:
                with contextlib.closing(self.worker_for("127.0.0.1", pool)) as worker:
                    worker.register(pool)
            except LinkError as error:
                raise TransportUnavailable(f"the ucx transport cannot write to this pool: {error}") from error
        return UcxListener(self, pool, binding, key, events)

    def connect(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> Link:
        with as_link_error("connecting over ucx"):
            return UcxLink(self, source, endpoint, key, name)
