import os

import pytest

from mpstrain.config.request import Request
from mpstrain.host import resources
from mpstrain.training.trainer import share_threads

GIB = 2**30
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/pod/own\n3:cpu,cpuacct:/pod/own\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
    "sys/fs/cgroup/memory/memory.stat": "total_cache 999999\ntotal_rss 100\ntotal_shmem 20",
}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/own\n",
    "sys/fs/cgroup/pod/own/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/own/memory.max": "max",
    "sys/fs/cgroup/pod/cpu.max": "200000 100000",
    "sys/fs/cgroup/pod/memory.max": GIB,
    "sys/fs/cgroup/pod/memory.stat": "anon 100\nfile 999999\nshmem 20",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_cpu_limit_of_2_on_a_64_core_node_is_shared_by_both_processes(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    count = resources.cpu_count(tmp_path)
    assert resources.free_memory(tmp_path) == GIB - 120
    assert (count, resources.cpu_count(tmp_path / "no cgroups")) == (2, 64)
    monkeypatch.setattr(resources, "cpu_count", lambda: count)
    assert share_threads(Request("pendulum").training) == (1, 1)
