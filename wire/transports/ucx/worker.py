"""libucp's objects, with their lifetimes. One thread at a time may use a worker and what was made from it."""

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
from wire.transports.ucx import bindings as libucp
from wire.transports.ucx.devices import UcxDevices, UcxLane

CLOSE_WAIT_S = 1.0

_LANES = {UcxLane.VERBS: "rc", UcxLane.TCP: "tcp"}
"""Never shared memory: a peer's mapping would outlive the fence."""
_PUTS_TAKE_REGISTRATIONS = (1, 16)
"""An older put may ignore the registration that it is given, and must find it in the registration cache."""
_PUTS_TAKE_DEVICE_MEMORY = (1, 16)
"""An older put has the CPU copy a short piece, wherever that lies."""
_HELPERS: dict[MemoryKind, str] = {"host": "", "cuda": ",cuda_copy", "rocm": ",rocm_copy"}
"""UCX knows a device's memory only through these. Never their ipc kin, for the same reason as shared memory."""


@dataclass(frozen=True)
class MemoryRegistration:
    memory: Memory  # kept alive for as long as UCX may touch it
    handle: c_void_p


class UcpWorker:
    """A UCP context with one worker. They share nothing with another, so closing ends every way into the memory."""

    def __init__(self, library: ctypes.CDLL, devices: UcxDevices, kind: MemoryKind = "host") -> None:
        if kind != "host" and devices.lane is not UcxLane.VERBS:
            raise LinkError("UCX's tcp lane cannot reach a GPU's memory")
        if kind != "host" and libucp.version(library) < _PUTS_TAKE_DEVICE_MEMORY:
            raise LinkError("a GPU's memory needs libucp {}.{} or newer".format(*_PUTS_TAKE_DEVICE_MEMORY))

        self.library = library
        self.lane = devices.lane
        self.handle = c_void_p()
        self._context = c_void_p()
        self._registrations: list[MemoryRegistration] = []
        self._remotes: list[UcpEndpoint] = []
        self._events = c_int()
        try:
            self._start(devices, kind)
            if kind != "host":
                self._require_support(kind)
        except BaseException:
            self.close()
            raise

    def _start(self, devices: UcxDevices, kind: MemoryKind) -> None:
        settings = {
            "TLS": _LANES[devices.lane] + _HELPERS[kind],
            "NET_DEVICES": ",".join(devices.names),
            "KEEPALIVE_INTERVAL": "inf",  # The link's socket tells of a death, and an idle writer cannot answer.
        }
        if libucp.version(self.library) >= _PUTS_TAKE_REGISTRATIONS:
            settings["RCACHE_ENABLE"] = "n"  # The cache would watch every munmap of the process, for nothing.

        config = c_void_p()
        self.check(self.library.ucp_config_read(None, None, byref(config)), "read its UCX_* variables")
        try:
            for name, value in settings.items():
                self.check(self.library.ucp_config_modify(config, name.encode(), value.encode()), f"set {name}")
            features = libucp.UcpContextParams(libucp.UcpContextParams.MASK, libucp.FEATURE_RMA | libucp.FEATURE_WAKEUP)
            status = self.library.ucp_init_version(*libucp.API_VERSION, byref(features), config, byref(self._context))
            self.check(status, f"open {settings['NET_DEVICES']}")
        finally:
            self.library.ucp_config_release(config)

        mode = libucp.UcpWorkerParams(libucp.UcpWorkerParams.MASK, libucp.THREAD_MODE_SERIALIZED)
        status = self.library.ucp_worker_create(self._context, byref(mode), byref(self.handle))
        self.check(status, f"start a worker on {settings['NET_DEVICES']}")
        self.check(self.library.ucp_worker_get_efd(self.handle, byref(self._events)), "watch a worker")

    def _require_support(self, kind: MemoryKind) -> None:
        found = libucp.UcpContextAttributes(libucp.UcpContextAttributes.MASK)
        self.check(self.library.ucp_context_query(self._context, byref(found)), "list its kinds of memory")
        if not found.memory_types >> libucp.MEMORY_TYPES[kind] & 1:
            raise LinkError(f"this libucp has no {kind} module; name one that has with --libucp")

    def check(self, status: int, doing: str) -> None:
        libucp.check(self.library, status, doing)

    def address(self) -> bytes:
        packed, size = c_void_p(), c_size_t()
        self.check(self.library.ucp_worker_get_address(self.handle, byref(packed), byref(size)), "pack an address")
        address = ctypes.string_at(packed, size.value)
        self.library.ucp_worker_release_address(self.handle, packed)
        return address

    def register(self, memory: Memory) -> MemoryRegistration:
        params, handle = libucp.UcpMemoryParams(libucp.UcpMemoryParams.MASK, memory.address, memory.size), c_void_p()
        params.memory_type = libucp.MEMORY_TYPES[memory.kind]
        status = self.library.ucp_mem_map(self._context, byref(params), byref(handle))
        self.check(status, f"register {memory.size:,} bytes")
        self._registrations.append(MemoryRegistration(memory, handle))
        if memory.on_device and not libucp.names_a_nic(self.remote_key(self._registrations[-1])):
            raise LinkError("no NIC can register the GPU's memory; that takes a peer memory driver or dmabuf")
        return self._registrations[-1]

    def remote_key(self, registration: MemoryRegistration) -> bytes:
        packed, size = c_void_p(), c_size_t()
        status = self.library.ucp_rkey_pack(self._context, registration.handle, byref(packed), byref(size))
        self.check(status, "pack a remote key")
        key = ctypes.string_at(packed, size.value)
        self.library.ucp_rkey_buffer_release(packed)
        return key

    def connect(self, address: bytes) -> "UcpEndpoint":
        self._remotes.append(UcpEndpoint(self, address))
        return self._remotes[-1]

    def progress(self) -> bool:
        """Does the work that is due, and returns whether there was any."""
        return bool(self.library.ucp_worker_progress(self.handle))

    def wait(self, connection: socket.socket, timeout_s: float | None) -> bool:
        """Does the work that is due, or else sleeps until there is some. Returns whether the socket is readable."""
        status = libucp.BUSY if self.progress() else self.library.ucp_worker_arm(self.handle)
        if status == libucp.BUSY:
            timeout_s = 0
        else:
            self.check(status, "arm a worker")

        watched = select.poll()
        watched.register(connection, select.POLLIN)
        watched.register(self._events.value, select.POLLIN)
        ready = watched.poll(None if timeout_s is None else timeout_s * 1000)
        return any(descriptor == connection.fileno() for descriptor, _ in ready)

    def close(self) -> None:
        while self._remotes:
            self._remotes.pop().close()
        if self.handle:
            self.library.ucp_worker_destroy(self.handle)  # and with it the queue pairs or sockets
        for registration in self._registrations:
            self.library.ucp_mem_unmap(self._context, registration.handle)
        if self._context:
            self.library.ucp_cleanup(self._context)
        self.handle, self._context, self._registrations = c_void_p(), c_void_p(), []


class UcpEndpoint:
    """An endpoint: a worker's way to a worker elsewhere."""

    def __init__(self, worker: UcpWorker, address: bytes) -> None:
        self._worker = worker
        self._library = worker.library
        self._handle = c_void_p()
        self._keys: list[c_void_p] = []
        self._requests: deque[int] = deque()

        # Without a handler, UCX may abort the process when its peer fails.
        failures: list[int] = []
        self._failures = failures
        self._handler = libucp.ErrorHandler(lambda _, endpoint, status: failures.append(status))
        params = libucp.UcpEndpointParams(libucp.UcpEndpointParams.MASK, address, libucp.ERROR_MODE_PEER, self._handler)
        status = self._library.ucp_ep_create(worker.handle, byref(params), byref(self._handle))
        worker.check(status, "reach the receiver")

    def unpack(self, remote_key: bytes) -> c_void_p:
        key = c_void_p()
        self._worker.check(self._library.ucp_ep_rkey_unpack(self._handle, remote_key, byref(key)), "use a remote key")
        self._keys.append(key)
        return key

    def put(self, source: MemoryRegistration, piece: slice, address: int, key: c_void_p) -> None:
        """Starts a write, which may read the source until `flush` or `close` has returned."""
        params = libucp.UcpRequestParams(libucp.REQUEST_MEMORY, memh=source.handle)  # Else UCX registers each piece.
        start, length = source.memory.address + piece.start, piece.stop - piece.start
        self._track(self._library.ucp_put_nbx(self._handle, start, length, address, key, byref(params)))

    def flush(self, connection: socket.socket, deadline: float) -> None:
        """Returns once every write has landed. Fails at the deadline, or as soon as the socket is readable."""
        self._track(self._library.ucp_ep_flush_nbx(self._handle, byref(libucp.UcpRequestParams())))
        ended = False
        while True:
            while self._requests and (status := self._status(self._requests[0])) != libucp.IN_PROGRESS:
                self._library.ucp_request_free(self._requests.popleft())
                self._worker.check(status, "write")
            if self._failures:
                self._worker.check(self._failures[0], "write")
            if not self._requests:
                return
            if ended:
                raise LinkError("the receiver ended the link")
            ended = self._worker.wait(connection, seconds_until(deadline))

    def close(self) -> None:
        """Cancels what is in flight, without a word to the peer, which may be dead."""
        params = libucp.UcpRequestParams(libucp.REQUEST_FLAGS, libucp.CLOSE_FORCE)
        with contextlib.suppress(LinkError):
            self._track(self._library.ucp_ep_close_nbx(self._handle, byref(params)))

        deadline = time.monotonic() + CLOSE_WAIT_S
        for request in self._requests:
            while self._status(request) == libucp.IN_PROGRESS and time.monotonic() < deadline:
                self._worker.progress()
            self._library.ucp_request_free(request)
        for key in self._keys:  # only now, since the cancelled writes pointed to them
            self._library.ucp_rkey_destroy(key)

    def _status(self, request: int) -> int:
        return int(self._library.ucp_request_check_status(request))

    def _track(self, request: int) -> None:
        if libucp.LAST_ERROR <= request <= 0:
            self._worker.check(request, "write")
        else:
            self._requests.append(request)
