"""Wraps libucp's objects, and owns their lifetimes. One thread at a time may use a worker and what was made from it."""

import contextlib
import ctypes
import select
import socket
import time
from collections import deque
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from wire.kv.memory import Memory, MemoryKind
from wire.transports.base import LinkError
from wire.transports.sockets import seconds_until
from wire.transports.ucx import bindings
from wire.transports.ucx.devices import UcxDevices, UcxLane

CLOSE_WAIT_S = 1.0

_LANES = {UcxLane.VERBS: "rc", UcxLane.TCP: "tcp"}
"""UCX_TLS for each lane. It never includes shared memory, since a peer's mapping would outlive the fence."""
_PUTS_TAKE_REGISTRATIONS = (1, 16)
"""Before this version of libucp, a put may ignore the registration that it is given, and look in the registration
cache instead."""
_PUTS_TAKE_DEVICE_MEMORY = (1, 16)
"""Before this version of libucp, a put copies a short piece with the CPU, even if the piece is in a GPU's memory."""
_GPU_MODULES: dict[MemoryKind, str] = {"host": "", "cuda": ",cuda_copy", "rocm": ",rocm_copy"}
"""UCX can use GPU memory only through these. cuda_ipc and rocm_ipc are left out, like shared memory."""


@dataclass(frozen=True)
class MemoryRegistration:
    """Memory that is registered with a UCP context."""

    memory: Memory  # kept alive for as long as UCX may touch it
    handle: c_void_p


class UcpWorker:
    """A UCP context with one worker.

    It shares nothing with any other, so closing it ends every remote access to the memory that it registered.
    """

    def __init__(self, library: ctypes.CDLL, devices: UcxDevices, kind: MemoryKind = "host") -> None:
        if kind != "host" and devices.lane is not UcxLane.VERBS:
            raise LinkError("UCX's tcp lane cannot reach a GPU's memory")
        if kind != "host" and bindings.version(library) < _PUTS_TAKE_DEVICE_MEMORY:
            raise LinkError("a GPU's memory needs libucp {}.{} or newer".format(*_PUTS_TAKE_DEVICE_MEMORY))

        self.library = library
        self.lane = devices.lane
        self.handle = c_void_p()
        self._context = c_void_p()
        self._registrations: list[MemoryRegistration] = []
        self._endpoints: list[UcpEndpoint] = []
        self._event_fd = c_int()
        try:
            self._start(devices, kind)
            if kind != "host":
                self._require_support(kind)
        except BaseException:
            self.close()
            raise

    def _start(self, devices: UcxDevices, kind: MemoryKind) -> None:
        """Creates the context and the worker on these devices, and gets the descriptor that signals events."""
        settings = {
            "TLS": _LANES[devices.lane] + _GPU_MODULES[kind],
            "NET_DEVICES": ",".join(devices.names),
            "KEEPALIVE_INTERVAL": "inf",  # The link's socket reveals a dead peer, and idle writers answer no probes.
        }
        if bindings.version(self.library) >= _PUTS_TAKE_REGISTRATIONS:
            settings["RCACHE_ENABLE"] = "n"  # The cache would watch every munmap of the process, for nothing.

        config = c_void_p()
        self.check(self.library.ucp_config_read(None, None, byref(config)), "read its UCX_* variables")
        try:
            for name, value in settings.items():
                self.check(self.library.ucp_config_modify(config, name.encode(), value.encode()), f"set {name}")
            features = bindings.UcpContextParams(
                bindings.UcpContextParams.MASK, bindings.FEATURE_RMA | bindings.FEATURE_WAKEUP
            )
            status = self.library.ucp_init_version(*bindings.API_VERSION, byref(features), config, byref(self._context))
            self.check(status, f"open {settings['NET_DEVICES']}")
        finally:
            self.library.ucp_config_release(config)

        mode = bindings.UcpWorkerParams(bindings.UcpWorkerParams.MASK, bindings.THREAD_MODE_SERIALIZED)
        status = self.library.ucp_worker_create(self._context, byref(mode), byref(self.handle))
        self.check(status, f"start a worker on {settings['NET_DEVICES']}")
        self.check(self.library.ucp_worker_get_efd(self.handle, byref(self._event_fd)), "watch a worker")

    def _require_support(self, kind: MemoryKind) -> None:
        """Raises LinkError unless this libucp has the module for that kind of GPU memory."""
        found = bindings.UcpContextAttributes(bindings.UcpContextAttributes.MASK)
        self.check(self.library.ucp_context_query(self._context, byref(found)), "list its kinds of memory")
        if not found.memory_types >> bindings.MEMORY_TYPES[kind] & 1:
            raise LinkError(f"this libucp has no {kind} module; name one that has with --libucp")

    def check(self, status: int, doing: str) -> None:
        bindings.check(self.library, status, doing)

    def address(self) -> bytes:
        """Returns the packed address at which another worker can connect to this one."""
        packed, size = c_void_p(), c_size_t()
        self.check(self.library.ucp_worker_get_address(self.handle, byref(packed), byref(size)), "pack an address")
        address = ctypes.string_at(packed, size.value)
        self.library.ucp_worker_release_address(self.handle, packed)
        return address

    def register(self, memory: Memory) -> MemoryRegistration:
        """Registers memory until the worker closes. It raises LinkError for GPU memory that no NIC can reach."""
        handle = c_void_p()
        params = bindings.UcpMemoryParams(bindings.UcpMemoryParams.MASK, memory.address, memory.size)
        params.memory_type = bindings.MEMORY_TYPES[memory.kind]
        status = self.library.ucp_mem_map(self._context, byref(params), byref(handle))
        self.check(status, f"register {memory.size:,} bytes")
        registration = MemoryRegistration(memory, handle)
        self._registrations.append(registration)
        if memory.on_device and not bindings.names_a_nic(self.remote_key(registration)):
            raise LinkError("no NIC can register the GPU's memory; that takes a peer memory driver or dmabuf")
        return registration

    def remote_key(self, registration: MemoryRegistration) -> bytes:
        """Returns the packed key with which a peer can write to the registered memory."""
        packed, size = c_void_p(), c_size_t()
        status = self.library.ucp_rkey_pack(self._context, registration.handle, byref(packed), byref(size))
        self.check(status, "pack a remote key")
        key = ctypes.string_at(packed, size.value)
        self.library.ucp_rkey_buffer_release(packed)
        return key

    def connect(self, address: bytes) -> "UcpEndpoint":
        """Returns an endpoint to the worker at this address. It is closed with this worker."""
        self._endpoints.append(UcpEndpoint(self, address))
        return self._endpoints[-1]

    def progress(self) -> bool:
        """Does the work that is due, and returns whether there was any."""
        return bool(self.library.ucp_worker_progress(self.handle))

    def wait(self, connection: socket.socket, timeout_s: float | None) -> bool:
        """Does the work that is due, or else sleeps until there is some. Returns whether the socket is readable."""
        status = bindings.BUSY if self.progress() else self.library.ucp_worker_arm(self.handle)
        if status == bindings.BUSY:
            timeout_s = 0
        else:
            self.check(status, "arm a worker")

        watched = select.poll()
        watched.register(connection, select.POLLIN)
        watched.register(self._event_fd.value, select.POLLIN)
        ready = watched.poll(None if timeout_s is None else timeout_s * 1000)
        return any(descriptor == connection.fileno() for descriptor, _ in ready)

    def close(self) -> None:
        while self._endpoints:
            self._endpoints.pop().close()
        if self.handle:
            self.library.ucp_worker_destroy(self.handle)  # and with it the queue pairs or sockets
        for registration in self._registrations:
            self.library.ucp_mem_unmap(self._context, registration.handle)
        if self._context:
            self.library.ucp_cleanup(self._context)
        self.handle = c_void_p()
        self._context = c_void_p()
        self._registrations = []


class UcpEndpoint:
    """A worker's connection to a remote worker."""

    def __init__(self, worker: UcpWorker, address: bytes) -> None:
        self._worker = worker
        self._library = worker.library
        self._handle = c_void_p()
        self._keys: list[c_void_p] = []
        self._requests: deque[int] = deque()

        # Without a handler, UCX may abort the process when its peer fails.
        failures: list[int] = []
        self._failures = failures
        self._handler = bindings.ErrorHandler(lambda _, endpoint, status: failures.append(status))
        params = bindings.UcpEndpointParams(
            bindings.UcpEndpointParams.MASK, address, bindings.ERROR_MODE_PEER, self._handler
        )
        status = self._library.ucp_ep_create(worker.handle, byref(params), byref(self._handle))
        worker.check(status, "reach the receiver")

    def unpack(self, remote_key: bytes) -> c_void_p:
        """Returns a remote key in the form that `put` takes. It is valid until the endpoint closes."""
        key = c_void_p()
        self._worker.check(self._library.ucp_ep_rkey_unpack(self._handle, remote_key, byref(key)), "use a remote key")
        self._keys.append(key)
        return key

    def put(self, source: MemoryRegistration, piece: slice, address: int, key: c_void_p) -> None:
        """Starts a write, which may read the source until `flush` or `close` has returned."""
        # Without the registration's handle, UCX would register each piece.
        params = bindings.UcpRequestParams(bindings.REQUEST_MEMORY, memh=source.handle)
        start = source.memory.address + piece.start
        length = piece.stop - piece.start
        self._track(self._library.ucp_put_nbx(self._handle, start, length, address, key, byref(params)))

    def flush(self, connection: socket.socket, deadline: float) -> None:
        """Waits until every write has arrived. It fails at the deadline, or as soon as the socket is readable."""
        self._track(self._library.ucp_ep_flush_nbx(self._handle, byref(bindings.UcpRequestParams())))
        ended = False
        while True:
            self._reap_finished_requests()
            if self._failures:
                self._worker.check(self._failures[0], "write")
            if not self._requests:
                return
            if ended:
                raise LinkError("the receiver ended the link")
            ended = self._worker.wait(connection, seconds_until(deadline))

    def close(self) -> None:
        """Cancels the writes in flight and closes the endpoint, without notifying the peer, which may be dead."""
        params = bindings.UcpRequestParams(bindings.REQUEST_FLAGS, bindings.CLOSE_FORCE)
        with contextlib.suppress(LinkError):
            self._track(self._library.ucp_ep_close_nbx(self._handle, byref(params)))

        deadline = time.monotonic() + CLOSE_WAIT_S
        for request in self._requests:
            while self._status(request) == bindings.IN_PROGRESS and time.monotonic() < deadline:
                self._worker.progress()
            self._library.ucp_request_free(request)
        for key in self._keys:  # only now, since the cancelled writes pointed to them
            self._library.ucp_rkey_destroy(key)

    def _reap_finished_requests(self) -> None:
        """Frees the oldest requests that have finished, and raises LinkError for one that failed."""
        while self._requests:
            status = self._status(self._requests[0])
            if status == bindings.IN_PROGRESS:
                return
            self._library.ucp_request_free(self._requests.popleft())
            self._worker.check(status, "write")

    def _status(self, request: int) -> int:
        return int(self._library.ucp_request_check_status(request))

    def _track(self, request: int) -> None:
        """Takes a non-blocking call's result: a status if it has ended, and otherwise a request to wait for."""
        if bindings.LAST_ERROR <= request <= 0:
            self._worker.check(request, "write")
        else:
            self._requests.append(request)
