"""ctypes bindings for the part of UCX's C interface that one-sided writes need. Names and layouts follow ucp/api/ucp.h.

Each struct opens with a mask of the fields that are set, and libucp reads no others. So the layouts of 1.13 serve
later versions too.
"""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

from wire.kv.memory import MemoryKind
from wire.transports.base import LinkError, TransportUnavailable

SYSTEM_LIBRARY = "libucp.so.0"
API_VERSION = (1, 13)

LOAD_SETTINGS = {
    # Otherwise UCX replaces faulthandler's handlers for SIGSEGV and other fatal signals, and any handler for SIGHUP.
    "UCX_HANDLE_ERRORS": "none",
    "UCX_ERROR_SIGNALS": "",
    "UCX_DEBUG_SIGNO": "0",
}
"""UCX reads these from the environment as it is loaded, and has no call to set them."""

IN_PROGRESS = 1
BUSY = -15
LAST_ERROR = -100

FEATURE_RMA = 1 << 1
FEATURE_WAKEUP = 1 << 4
THREAD_MODE_SERIALIZED = 1
ERROR_MODE_PEER = 1
CLOSE_FORCE = 1 << 0
REQUEST_FLAGS = 1 << 4
REQUEST_MEMORY = 1 << 8
MEMORY_TYPES: dict[MemoryKind, int] = {"host": 0, "cuda": 1, "rocm": 3}

ErrorHandler = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, ctypes.c_int8)
_NIC_KEY_BYTES = 8  # The length identifies a NIC's key: cuda_copy's keys have 0 bytes, and rocm_copy's have 16.
_SPARE = ("spare", c_uint64 * 32)  # room for the fields that follow, in any version


class UcpContextParams(ctypes.Structure):
    """Mirrors ucp_params_t."""

    MASK = 0b1
    _fields_ = (("field_mask", c_uint64), ("features", c_uint64), _SPARE)


class UcpContextAttributes(ctypes.Structure):
    """Mirrors ucp_context_attr_t."""

    MASK = 0b100
    _fields_ = (("field_mask", c_uint64), ("unset", c_uint64 * 2), ("memory_types", c_uint64), _SPARE)


class UcpWorkerParams(ctypes.Structure):
    """Mirrors ucp_worker_params_t."""

    MASK = 0b1
    _fields_ = (("field_mask", c_uint64), ("thread_mode", c_int), _SPARE)


class UcpMemoryParams(ctypes.Structure):
    """Mirrors ucp_mem_map_params_t."""

    MASK = 0b10011
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_void_p),
        ("length", c_size_t),
        ("unset", c_uint * 2),
        ("memory_type", c_int),
        _SPARE,
    )


class UcpEndpointParams(ctypes.Structure):
    """Mirrors ucp_ep_params_t."""

    MASK = 0b111
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_char_p),
        ("err_mode", c_int),
        ("err_handler", ErrorHandler),
        ("err_handler_arg", c_void_p),
        _SPARE,
    )


class UcpRequestParams(ctypes.Structure):
    """Mirrors ucp_request_param_t."""

    _fields_ = (("op_attr_mask", c_uint32), ("flags", c_uint32), ("unset", c_uint64 * 7), ("memh", c_void_p), _SPARE)


_STATUS = ctypes.c_int8  # a packed enum
_REQUEST = ctypes.c_ssize_t  # 0 when done at once, a negative status, or a pointer
_POINTER = c_void_p

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ucs_status_string": (c_char_p, _STATUS),
    "ucp_get_version": (None, _POINTER, _POINTER, _POINTER),
    "ucp_config_read": (_STATUS, c_char_p, c_char_p, _POINTER),
    "ucp_config_modify": (_STATUS, _POINTER, c_char_p, c_char_p),
    "ucp_config_release": (None, _POINTER),
    "ucp_init_version": (_STATUS, c_uint, c_uint, _POINTER, _POINTER, _POINTER),
    "ucp_context_query": (_STATUS, _POINTER, _POINTER),
    "ucp_cleanup": (None, _POINTER),
    "ucp_worker_create": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_worker_destroy": (None, _POINTER),
    "ucp_worker_get_address": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_worker_release_address": (None, _POINTER, _POINTER),
    "ucp_worker_get_efd": (_STATUS, _POINTER, _POINTER),
    "ucp_worker_arm": (_STATUS, _POINTER),
    "ucp_worker_progress": (c_uint, _POINTER),
    "ucp_mem_map": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_mem_unmap": (_STATUS, _POINTER, _POINTER),
    "ucp_rkey_pack": (_STATUS, _POINTER, _POINTER, _POINTER, _POINTER),
    "ucp_rkey_buffer_release": (None, _POINTER),
    "ucp_rkey_destroy": (None, _POINTER),
    "ucp_ep_create": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_ep_rkey_unpack": (_STATUS, _POINTER, c_char_p, _POINTER),
    "ucp_ep_flush_nbx": (_REQUEST, _POINTER, _POINTER),
    "ucp_ep_close_nbx": (_REQUEST, _POINTER, _POINTER),
    "ucp_put_nbx": (_REQUEST, _POINTER, _POINTER, c_size_t, c_uint64, _POINTER, _POINTER),
    "ucp_request_check_status": (_STATUS, _POINTER),
    "ucp_request_free": (None, _POINTER),
}


def load(path: str | None) -> ctypes.CDLL:
    """Loads libucp and declares its functions. It raises TransportUnavailable if the library is missing or too old."""
    try:
        library = _open(path or SYSTEM_LIBRARY)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise TransportUnavailable(
            f"the ucx transport cannot load libucp ({error}); install Debian's or Ubuntu's libucx0 or "
            "conda-forge's ucx, and name a libucp.so.0 outside the loader's path with --libucp"
        ) from error

    found = version(library)
    if found < API_VERSION:
        raise TransportUnavailable(
            f"libucp is version {found[0]}.{found[1]}, and the ucx transport needs "
            f"{API_VERSION[0]}.{API_VERSION[1]} or newer; install conda-forge's ucx, and name it with --libucp"
        )
    return library


def version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor, patch = c_uint(), c_uint(), c_uint()
    library.ucp_get_version(ctypes.byref(major), ctypes.byref(minor), ctypes.byref(patch))
    return major.value, minor.value


def check(library: ctypes.CDLL, status: int, doing: str) -> None:
    """Raises LinkError if a UCX status is an error."""
    if status < 0:
        raise LinkError(f"UCX could not {doing}: {library.ucs_status_string(status).decode()}")


def names_a_nic(remote_key: bytes) -> bool:
    """Returns whether a packed remote key shows that a NIC has registered the memory.

    `ucp_mem_map` succeeds on GPU memory even if no NIC can register it, and no UCX call reports that. A packed key has
    a 64-bit map of memory domains, a byte for the memory's type, and then each domain's key after its length.
    """
    offset = 9
    for _ in range(int.from_bytes(remote_key[:8], "little").bit_count()):
        if remote_key[offset] == _NIC_KEY_BYTES:
            return True
        offset += 1 + remote_key[offset]
    return False


def _open(path: str) -> ctypes.CDLL:
    """Opens the library under LOAD_SETTINGS, and then restores the environment, which child processes inherit."""
    before = {name: os.environ[name] for name in LOAD_SETTINGS if name in os.environ}
    os.environ.update(LOAD_SETTINGS)
    try:
        return ctypes.CDLL(path)
    finally:
        for name in LOAD_SETTINGS:
            del os.environ[name]
        os.environ.update(before)
