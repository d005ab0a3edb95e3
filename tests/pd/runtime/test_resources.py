"""The cores and memory that a process may use, also inside a container."""

import os

import pytest

from pd.runtime.resources import available_bytes, usable_cores

MIB = 2**20

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/memory.current": "1",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    "sys/fs/cgroup/pod/memory.max": str(500 * MIB),
    "sys/fs/cgroup/pod/memory.current": str(300 * MIB),
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\nactive_file {10 * MIB}\ninactive_file {90 * MIB}\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(500 * MIB),
    "sys/fs/cgroup/memory/memory.usage_in_bytes": str(300 * MIB),
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MIB}\n",
}


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_cgroup_limits_bound_cores_and_memory(tmp_path, files, sixteen_cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), available_bytes(tmp_path)) == (3, 300 * MIB)


def test_affinity_and_physical_cores_bound_the_threads(tmp_path, sixteen_cores, monkeypatch):
    assert usable_cores(tmp_path) == 16
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {4, 5})
    assert usable_cores(tmp_path) == 2
