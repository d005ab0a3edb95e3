"""Binds the CUDA runtime's calls that torch does not expose. HIP has the same ones under its own prefix."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import torch

from wire.kv.memory import DeviceError

_LAZY_PEER_ACCESS = 1  # cudaIpcMemLazyEnablePeerAccess
_FLUSH_OPTIONS = 117  # cudaDevAttrGPUDirectRDMAFlushWritesOptions
_HOST_CAN_FLUSH = 1  # cudaFlushGPUDirectRDMAWritesOptionHost
_CURRENT_DEVICE = 0  # cudaFlushGPUDirectRDMAWritesTargetCurrentDevice
_TO_OWNER = 100  # cudaFlushGPUDirectRDMAWritesToOwner


class _IpcMemHandle(ctypes.Structure):
    """The runtime's `cudaIpcMemHandle_t`, which is passed by value."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class CudaRuntime:
    """Allocates one GPU's memory, and shares it between processes. Any thread may call a method."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._prefix = "hip" if torch.version.hip else "cuda"
        # dlsym also searches a library's dependencies, so this finds the same runtime that torch uses.
        self._library = ctypes.CDLL(torch._C.__file__)

        options = c_int()
        if not torch.version.hip:
            self._call("DeviceGetAttribute", byref(options), _FLUSH_OPTIONS, index)
        self._can_flush = bool(options.value & _HOST_CAN_FLUSH)

    def attach(self) -> None:
        """Makes the device's context current on this thread."""
        self._call("SetDevice", self._index)

    def driver_version(self) -> int:
        """Returns the newest version of CUDA or HIP that the driver supports."""
        version = c_int()
        self._call("DriverGetVersion", byref(version))
        return version.value

    def allocate(self, size: int) -> int:
        address = c_void_p()
        self._call_attached("Malloc", byref(address), c_size_t(size))
        return address.value or 0

    def free(self, address: int) -> None:
        self._call("Free", c_void_p(address))

    def export(self, address: int) -> bytes:
        """Returns the IPC handle through which another process can map an allocation."""
        handle = _IpcMemHandle()
        self._call_attached("IpcGetMemHandle", byref(handle), c_void_p(address))
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        """Maps another process's allocation, and returns its address here."""
        if len(handle) != ctypes.sizeof(_IpcMemHandle):
            raise DeviceError(f"a handle has {ctypes.sizeof(_IpcMemHandle)} bytes, and this one {len(handle)}")
        address = c_void_p()
        self._call_attached(
            "IpcOpenMemHandle", byref(address), _IpcMemHandle.from_buffer_copy(handle), c_uint(_LAZY_PEER_ACCESS)
        )
        return address.value or 0

    def close(self, address: int) -> None:
        self._call_attached("IpcCloseMemHandle", c_void_p(address))

    def flush_remote_writes(self) -> None:
        """Makes a NIC's GPUDirect RDMA writes visible to kernels. It costs nothing where the hardware does that."""
        if self._can_flush:
            self._call_attached("DeviceFlushGPUDirectRDMAWrites", _CURRENT_DEVICE, _TO_OWNER)

    def _call_attached(self, name: str, *arguments: object) -> None:
        self.attach()
        self._call(name, *arguments)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[self._prefix + name](*arguments):
            self._library[f"{self._prefix}GetLastError"]()  # Clears it, or torch would report it as its own.
            describe = self._library[f"{self._prefix}GetErrorString"]
            describe.restype = ctypes.c_char_p
            raise DeviceError(f"{self._prefix}{name} failed on GPU {self._index}: {describe(status).decode()}")
