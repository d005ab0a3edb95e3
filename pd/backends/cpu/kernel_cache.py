"""Keeps compiled kernels on disk.

numba's own cache finds a function by its file's path and time, misses a change to a helper in another file, and runs
whatever machine code it finds. This one is keyed by all that the code is made from, and checks it before it is loaded.
"""

import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from filelock import FileLock
from numba.core import serialize, sigutils
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from pd.errors import StartupError
from pd.files import read_checked, write_checked

COMPILE_WAIT_S = 600


def load_or_compile(function: Callable[..., None], signature: Any, options: dict[str, Any], cache: Path) -> Any:
    """Returns what `numba.cfunc` would, from the cache directory if the function was compiled before."""
    key = _key(function, signature)
    directory = cache / "kernels"
    path = directory / f"{function.__name__}-{key[:32]}"
    compiled = CFunc(function, sigutils.normalize_signature(signature), locals={}, options=options)
    compiled._cache = _KernelCacheEntry(path, key)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(directory / "lock", timeout=COMPILE_WAIT_S):  # Other nodes wait, then load the result.
            compiled.compile()
    except OSError as error:
        cause = error.strerror or error
        raise StartupError(f"cannot keep kernels in {directory}: {cause}; make room or set --cache-dir") from error
    return compiled


class _KernelCacheEntry:
    """One compiled function's file, behind the two methods that numba calls on a function's cache."""

    def __init__(self, path: Path, key: str) -> None:
        self._path = path
        self._key = key

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        payload = read_checked(self._path, self._key)
        return None if payload is None else CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "code that holds this process's addresses cannot be kept"
        write_checked(self._path, self._key, serialize.dumps(result._reduce()))


def _key(function: Callable[..., None], signature: Any) -> str:
    """Hashes all that decides a function's machine code: the compiler, the processor, the sources and the signature."""
    compiler = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
    processor = cpu_target.target_context.codegen().magic_tuple()
    sources = [_file_digest(path) for path in (*_backend_sources(), Path(inspect.getfile(function)))]
    constants = sorted(set(_constants(function)))
    parts = compiler, processor, sources, constants, function.__module__, function.__qualname__, str(signature)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _constants(function: Callable[..., Any]) -> Iterator[str]:
    """Yields the global numbers that are compiled into a function and its helpers. Some come from other packages."""
    assert function.__closure__ is None, "the key does not cover a closure's values"
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float):
            yield f"{name}={value!r}"
        elif helper := getattr(value, "py_func", None):
            yield from _constants(helper)


@functools.cache
def _backend_sources() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*.py"))


@functools.cache
def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
