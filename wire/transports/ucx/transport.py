"""The `ucx` transport: the writer's NIC puts bytes straight into the receiver's pool, over RDMA.

A TCP socket sets each link up, and the link lasts as long as that socket. Each side has a UCP context and worker for
each link. To fence, the receiver destroys both along with the registration, which leaves nothing to write through.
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
from wire.kv.staging import DoubleBuffer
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
from wire.transports.ucx import bindings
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
"""A writer flushes once its unfinished puts reach either bound."""

_NOTICE = struct.Struct("<?QQ")  # whether a write starts or has ended, slot, generation

log = logging.getLogger(__name__)


class UcxLink(SocketLink):
    """A writer's UCP worker and endpoint."""

    def __init__(self, ucx: "UcxTransport", source: Memory, endpoint: Endpoint, key: str, name: str) -> None:
        self._ucx = ucx
        self._pool = source
        self._staging: DoubleBuffer | None = None
        self._registrations: dict[Memory, MemoryRegistration] = {}
        self._cleanup = contextlib.ExitStack()
        super().__init__("ucx", socket.AF_INET, split_address(endpoint.address), key, name)

    def _set_up(self, name: str, deadline: float) -> None:
        """Registers the source pool, or staging buffers if no NIC can reach the GPU, and accepts the remote pool."""
        try:
            worker = self._register(self._pool)
        except LinkError as error:
            if not isinstance(self._pool, DevicePool):
                raise
            log.warning("KV will leave the GPU through the host's memory: %s", error)
            self._cleanup.close()
            self._staging = DoubleBuffer(self._pool)
            worker = self._register(*self._staging.buffers)
        self._target = accept_pool(worker, self._socket, name, deadline)

    def _register(self, *sources: Memory) -> UcpWorker:
        """Starts a worker that lasts until the link closes, and registers the sources with it."""
        worker = self._ucx.worker_for(self._socket.getsockname()[0], sources[0])
        self._cleanup.callback(worker.close)
        self._registrations = {source: worker.register(source) for source in sources}
        return worker

    def _write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        """Puts the ranges straight from the pool, or else one staging buffer's worth at a time."""
        require_inside(copies, self._pool.size, self._target.size)
        self._send_notice(tenancy_id, starts=True)
        if self._staging is not None:
            targets = copies.target.split(self._staging.part_bytes)

            def put_part(buffer: StagingBuffer, part: Ranges) -> None:
                self._put(buffer, Copies(part.packed(), next(targets)))

            self._staging.send(copies.source, put_part)
        else:
            self._pool.attach_thread()
            self._put(self._pool, copies)
        self._send_notice(tenancy_id, starts=False)

    def _put(self, memory: Memory, copies: Copies) -> None:
        """Starts a put for each range, and returns once all have arrived."""
        endpoint = self._target.endpoint
        registration = self._registrations[memory]
        pieces = size = 0  # since the last flush
        for source, target in zip(copies.source.slices_to_write(), copies.target.slices_to_write(), strict=True):
            if pieces >= FLUSH_PIECES or size >= FLUSH_BYTES:
                endpoint.flush(self._socket, time.monotonic() + STALL_S)
                pieces = size = 0
            endpoint.put(registration, source, self._target.address + target.start, self._target.key)
            pieces += 1
            size += source.stop - source.start
        endpoint.flush(self._socket, time.monotonic() + STALL_S)

    def _send_notice(self, tenancy_id: TenancyId, *, starts: bool) -> None:
        """Tells a receiver on the tcp lane that a write starts or has ended, so that `revoke` knows what to stop."""
        if self._ucx.lane is UcxLane.TCP:
            self._socket.sendall(_NOTICE.pack(starts, tenancy_id.slot, tenancy_id.generation))
            read_ok(self._socket, time.monotonic() + STALL_S)

    def close(self) -> None:
        self._cleanup.close()
        super().close()


class UcxListener(SocketListener):
    """The receiver's end of the ucx links. It registers the pool anew for each, so that each can be fenced alone."""

    def __init__(self, ucx: "UcxTransport", pool: Memory, binding: Binding, key: str, events: LinkEvents) -> None:
        self._ucx = ucx
        self._pool = pool
        self._writing: dict[UcxReceiverProcess, tuple[int, int]] = {}  # the slot and generation of each write under way
        server, address = listen_on(binding, UcxTransport.port_offset)
        super().__init__(server, "ucx", address, key, events)

    def allow(self, link: str, tenancy_id: TenancyId, allowed: Ranges) -> None:
        """Does nothing, since a writer that has the remote key can write anywhere."""

    def revoke(self, tenancy_id: TenancyId) -> None:
        """Stops any receiver process on the tcp lane that is in the middle of a write for this tenancy.

        Bytes that a failed write left in socket buffers could otherwise arrive after its writer has promised to stop.
        """
        for receiver, tenancy in self._writing.copy().items():
            if tenancy == (tenancy_id.slot, tenancy_id.generation):
                receiver.stop()

    def fence(self, link: str) -> None:
        self._shut_down(link, socket.SHUT_RDWR)

    def _serve(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        if self._ucx.lane is UcxLane.VERBS:
            self._serve_verbs(connection, link, deadline, confirm)
        else:
            self._serve_tcp_lane(connection, link, deadline, confirm)

    def _serve_verbs(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        """Serves a link over RDMA, and destroys its worker and registration when the socket ends."""
        with contextlib.closing(self._ucx.worker_for(connection.getsockname()[0], self._pool)) as worker:
            offer_pool(worker, self._pool, connection, link, deadline)
            confirm()
            while not worker.wait(connection, None):  # The NIC writes the bytes, so this sleeps through writes.
                pass

    def _serve_tcp_lane(
        self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]
    ) -> None:
        """Serves a link through a child process, since on this lane libucp may abort the process when a writer dies."""
        assert isinstance(self._pool, PoolMemory) and self._pool.descriptor is not None
        (interface,) = self._ucx.devices_for(connection.getsockname()[0]).names
        receiver = UcxReceiverProcess(
            self._ucx.options.libucp, interface, self._pool.descriptor, connection, link, deadline
        )
        try:
            receiver.wait_until_ready(deadline)
            confirm()
            self._read_notices(connection, receiver)
        finally:
            receiver.close()
            self._writing.pop(receiver, None)

    def _read_notices(self, connection: socket.socket, receiver: UcxReceiverProcess) -> None:
        """Tracks which tenancy the link is writing, until the link or its receiver process ends."""
        watched = select.poll()
        watched.register(connection, select.POLLIN)
        watched.register(receiver.channel, select.POLLIN)
        while connection.fileno() in dict(watched.poll()):
            starts, slot, generation = _NOTICE.unpack(read_exactly(connection, _NOTICE.size))
            if starts:
                self._writing[receiver] = (slot, generation)
            else:
                self._writing.pop(receiver, None)
            connection.sendall(OK)
        raise LinkError("its UCX receiver process was stopped or has died")


class UcxTransport(Transport):
    """Writes KV with one-sided RDMA."""

    name = "ucx"
    port_offset = 2

    def __init__(self, options: TransportOptions) -> None:
        super().__init__(options)
        self._devices = choose_devices(options)
        self._library = bindings.load(options.libucp)
        self.lane = self._devices.lane
        if self.lane is UcxLane.TCP and rdma_ports():
            log.warning("--nic %s is no RDMA device, so ucx runs over TCP", options.nic)
        try:
            self.start_worker("127.0.0.1", 0 if options.on_device else options.pool_bytes).close()
        except LinkError as error:
            raise TransportUnavailable(f"the ucx transport cannot start: {error}") from error

    def devices_for(self, local_address: str) -> UcxDevices:
        """Returns the devices for a link from an address, or raises LinkError if the tcp lane would leave loopback."""
        if self.lane is UcxLane.TCP and not is_loopback(local_address):
            raise LinkError(f"the peer is on another host, and {TCP_LANE_IS_LOCAL}")
        return self._devices

    def start_worker(self, local_address: str, locked_bytes: int, kind: MemoryKind = "host") -> UcpWorker:
        """Returns a new worker. It raises LinkError if the memlock limit leaves no room for `locked_bytes`."""
        if self.lane is UcxLane.VERBS and (shortage := memlock_shortage(locked_bytes)):
            raise LinkError(shortage)
        return UcpWorker(self._library, self.devices_for(local_address), kind)

    def worker_for(self, local_address: str, memory: Memory) -> UcpWorker:
        """Returns a new worker that can register this memory on the calling thread."""
        memory.attach_thread()
        return self.start_worker(local_address, 0 if memory.on_device else memory.size, memory.kind)

    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        """Starts a listener, after checking that a NIC can register the pool if that is on a GPU."""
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
