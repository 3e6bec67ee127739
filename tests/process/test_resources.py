"""The memory that is left, read from copies of the kernel's files."""

import pytest

from tracebench.process.resources import free_memory, uses_gpu

MACHINE = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "500\n",
}
POD_LIMIT = {
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "900\n",
    "sys/fs/cgroup/pod/memory.stat": "active_file 7\ninactive_file 200\n",
}
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n",
    "proc/self/mountinfo": "31 25 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
}


def written(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (MACHINE | VERSION_2, 8000 * 1024),
        (MACHINE | VERSION_2 | POD_LIMIT, 300),
        (MACHINE | VERSION_1, 400),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(tmp_path, files, expected):
    assert free_memory(written(tmp_path, files)) == expected


def test_a_gpu_is_in_use_once_its_memory_is_mapped_and_not_when_its_library_is(tmp_path):
    maps = "7f00-7f01 r-xp 0 08:01 1 /usr/lib/libcuda.so.1\n"
    assert not uses_gpu(written(tmp_path, {"proc/self/maps": maps}))
    assert uses_gpu(
        written(tmp_path, {"proc/self/maps": maps + "2000-2001 rw-s 0 00:05 2 /dev/nvidia-uvm\n"})
    )
