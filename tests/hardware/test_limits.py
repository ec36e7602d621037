"""Limits, read from imitations of the files that Linux shows."""

import pytest

from tvm_ext.hardware import host
from tvm_ext.runtime_rules import limits as rules

V2 = "30 20 0:26 {root} {folder}/unified rw shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "31 20 0:27 {root} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 {root} {folder}/memory rw - cgroup cgroup rw,memory"
)
CASES = {
    "nested": (
        V2,
        "/",
        "0::/pod/app",
        {
            "unified/pod/cpu.max": "150000 100000",
            "unified/pod/memory.max": "4096",
            "unified/pod/app/cpu.max": "max 100000",
            "unified/pod/app/memory.max": "8192",
        },
        ([2], [4096, 8192]),
    ),
    "version 1 in a container": (
        V1,
        "/docker/abc",
        "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n2:cpuset:/other",
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1024",
        },
        ([1], [1024]),
    ),
    "no quota": (
        V1,
        "/",
        "4:cpu,cpuacct:/",
        {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        ([], []),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_limit_is_found(case, tmp_path):
    mounts, root, groups, limits, expected = CASES[case]
    process = {"mountinfo": mounts.format(root=root, folder=tmp_path), "cgroup": groups}
    for name, text in (limits | process).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (rules.cpu_quotas(str(tmp_path)), rules.memory_limits(str(tmp_path))) == expected


def test_the_defaults_follow_the_limits(monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    monkeypatch.setattr(rules, "cpu_quotas", lambda _: [3, 1])
    monkeypatch.setattr(rules, "memory_limits", lambda _: [1 << 21, 1 << 20])
    assert (rules.default_threads(), host.memory_limit()) == (1, 1 << 20)
