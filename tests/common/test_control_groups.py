"""Limits are read from trees laid out as the kernel's manuals for both versions describe."""

from lorakeet.common import control_groups
from lorakeet.common.control_groups import cpu_quota, memory_left
from lorakeet.common.sizes import available_host_memory
from lorakeet.executor.process.cores import plan_threads

UNLIMITED_1 = 9223372036854771712
SLICE = "sys/fs/cgroup/system.slice"
UNIT = f"{SLICE}/lorakeet.service"
SYSTEMD = {
    "proc/self/cgroup": "0::/system.slice/lorakeet.service",
    "proc/self/mountinfo": "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate",
    f"{UNIT}/memory.max": "max",
    f"{UNIT}/memory.high": "max",
    f"{UNIT}/memory.current": 100,
    f"{UNIT}/cpu.max": "max 100000",
    f"{SLICE}/other.service/memory.max": 1,
    f"{SLICE}/other.service/cpu.max": "1000 100000",
}


def limits(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return memory_left(root), cpu_quota(root)


def test_nothing_limits_a_process_without_groups_or_in_unlimited_ones(tmp_path):
    assert limits(tmp_path, {}) == (None, None)
    assert limits(tmp_path, SYSTEMD) == (None, None)


def test_a_units_own_limits(tmp_path):
    files = {f"{UNIT}/memory.max": 1000, f"{UNIT}/cpu.max": "150000 100000"}
    assert limits(tmp_path, SYSTEMD | files) == (900, 1.5)
    assert limits(tmp_path, {f"{UNIT}/memory.high": 600}) == (500, 1.5)
    assert limits(tmp_path, {f"{UNIT}/memory.current": 700}) == (0, 1.5)


def test_a_larger_ancestor_is_tighter_once_its_other_processes_fill_it(tmp_path):
    files = {
        f"{UNIT}/memory.max": 1000,
        f"{UNIT}/cpu.max": "400000 100000",
        f"{SLICE}/memory.max": 5000,
        f"{SLICE}/memory.current": 4800,
        f"{SLICE}/cpu.max": "100000 50000",
    }
    assert limits(tmp_path, SYSTEMD | files) == (200, 2)


def test_the_page_cache_is_room_and_shared_memory_is_not(tmp_path):
    files = {
        f"{UNIT}/memory.max": 1000,
        f"{UNIT}/memory.current": 1000,
        f"{UNIT}/memory.stat": "anon 190\nfile 800\nshmem 300\ninactive_file 400\nactive_file 100\nslab_reclaimable 10",
    }
    assert limits(tmp_path, SYSTEMD | files) == (510, None)


def test_a_container_with_its_own_namespace(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 1000, "sys/fs/cgroup/cpu.max": "50000 100000"}
    assert limits(tmp_path, files) == (1000, 0.5)
    assert limits(tmp_path, {"proc/self/cgroup": "0::/../elsewhere"}) == (None, None)


def test_version_1_beside_an_empty_version_2(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpuset:/\n4:memory:/a/b:c\n2:cpu,cpuacct:/x/y\n1:name=systemd:/\n0::/",
        "proc/self/mountinfo": (
            "37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            "40 36 0:36 / /my\\040groups rw - cgroup none rw,memory\n"
            "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
        ),
        "my groups/a/b:c/memory.limit_in_bytes": UNLIMITED_1,
        "my groups/a/memory.limit_in_bytes": 1000,
        "my groups/a/memory.usage_in_bytes": 900,
        "my groups/a/memory.stat": "inactive_file 1\ntotal_cache 700\ntotal_inactive_file 200\ntotal_active_file 50",
        "sys/fs/cgroup/cpu,cpuacct/x/y/cpu.cfs_quota_us": -1,
        "sys/fs/cgroup/cpu,cpuacct/x/y/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/cpu,cpuacct/x/cpu.cfs_quota_us": 300000,
        "sys/fs/cgroup/cpu,cpuacct/x/cpu.cfs_period_us": 100000,
    }
    assert limits(tmp_path, files) == (350, 3)


def test_a_container_of_version_1_that_is_shown_only_its_own_groups(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc/job",
        "proc/self/mountinfo": "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro master:1 - cgroup cgroup rw,memory",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": UNLIMITED_1,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 100,
        "sys/fs/cgroup/memory/memory.stat": "hierarchical_memory_limit 2000",
    }
    assert limits(tmp_path, files) == (1900, None)
    assert limits(tmp_path, {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": 500}) == (500, None)


def test_the_limits_size_the_memory_and_the_threads(monkeypatch):
    monkeypatch.setattr(control_groups, "memory_left", lambda: 12345)
    monkeypatch.setattr(control_groups, "cpu_quota", lambda: 0.5)
    assert available_host_memory() == 12345
    assert plan_threads(neighbours=1, place=0).count == 1
