"""The software and hardware of the machine that sends the requests."""

import contextlib
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil


def versions() -> dict[str, str]:
    return {"pd": version("pd-serve"), "python": platform.python_version(), "aiohttp": version("aiohttp")}


def hardware() -> dict[str, str | int]:
    processors = _values(Path("/proc/cpuinfo"), "model name")
    gpus = [name for path in Path("/proc/driver/nvidia/gpus").glob("*/information") for name in _values(path, "Model")]
    return {
        "system": platform.platform(),
        "processor": processors[0] if processors else platform.machine(),
        "logical_cpus": psutil.cpu_count() or 0,
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": ", ".join(gpus),
    }


def _values(path: Path, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(rf"^{name}\s*:\s*(.+)", path.read_text(), re.MULTILINE)
    return []
