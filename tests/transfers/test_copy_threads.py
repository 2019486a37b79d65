"""How many threads copy, and their lives."""

import os
import types
from pathlib import Path

import numpy as np
import pytest
from polling import comes_true

import cupy_pools
from cupy_pools._base.launcher import ranks_on_node
from cupy_pools._system.memory import topology
from cupy_pools._system.processors import processors
from cupy_pools._transfers import threads

MIB = 1 << 20


@pytest.fixture
def cpus(monkeypatch):
    """Two nodes of 16 processors, with a GPU on each."""
    fake = types.SimpleNamespace(
        allowed=lambda: frozenset(range(32)),
        granted=lambda: 32,
        shared_cache_bytes=lambda: 100 * MIB,
        of_node=lambda node: frozenset(range(16 * node, 16 * node + 16)),
        running_on=lambda cpus: fake.started_on.append(cpus) or processors.running_on(()),
        started_on=[],
    )
    monkeypatch.setattr(threads, "processors", fake)
    monkeypatch.setattr(topology, "gpu_node", lambda bus: int(bus[5:7]))
    return fake


@pytest.mark.parametrize(("mib", "helpers"), [(4, 1), (8, 2), (16, 4), (1024, 11)])
def test_the_number_follows_the_size(gpu, cpus, mib, helpers):
    started, wanted = threads.Threads(gpu).for_transfer(0, mib * MIB)
    assert started.helpers == wanted == helpers


@pytest.mark.parametrize(
    ("allowed", "granted", "ranks", "most"),
    [
        ({3}, 32, 1, 1),
        ({14, 15, 16}, 32, 1, 2),
        ({16, 17, 18}, 32, 1, 3),
        (range(32), 3, 1, 3),
        (range(32), 32, 8, 4),
        (range(32), 4, 8, 1),
    ],
)
def test_the_number_follows_what_the_rank_may_use(
    gpu, cpus, monkeypatch, allowed, granted, ranks, most
):
    cpus.allowed, cpus.granted = lambda: frozenset(allowed), lambda: granted
    monkeypatch.setattr(threads, "ranks_on_node", lambda: ranks)
    chooser = threads.Threads(gpu)
    assert (chooser.for_transfer(0, 1024 * MIB)[1] + 1, chooser.is_alone()) == (most, most == 1)


def test_only_many_threads_keep_a_ring_in_a_cache_that_has_room(gpu, cpus):
    cases = [(11, 50 * MIB), (3, 50 * MIB), (11, 64 * MIB)]
    assert [threads.Threads(gpu).should_cache(*case) for case in cases] == [True, False, False]


def test_each_gpu_has_threads_on_its_node(make_gpu, cpus):
    chooser = threads.Threads(make_gpu(devices=2))
    first, second, again = (chooser.for_transfer(device, 4 * MIB)[0] for device in (0, 1, 0))
    assert first is again is not second
    assert cpus.started_on == [cpus.of_node(0), cpus.of_node(1)]


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"LOCAL_WORLD_SIZE": "4"}, 1),
        ({"PMI_RANK": "0", "MPI_LOCALNRANKS": "6"}, 6),
        ({"PMI_RANK": "0", "MPI_LOCALNRANKS": "0"}, 1),
        ({"SLURM_PROCID": "1", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 4),
        ({"SLURM_PROCID": "1", "SLURM_STEP_TASKS_PER_NODE": "2,1"}, 2),
    ],
)
def test_ranks_on_the_node(monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ranks_on_node() == ranks


@pytest.mark.linux("has cgroups")
@pytest.mark.parametrize(
    ("member", "kind", "files", "granted"),
    [
        ("0::/job", "cgroup2 none rw", {"job/cpu.max": "max 100000"}, 64),
        ("0::/job", "cgroup2 none rw", {"cpu.max": "250000 100000"}, 2),
        ("0::/job", "cgroup2 none rw", {"job/cpu.max": "50000 100000"}, 1),
        ("0::/job", "cgroup2 none rw", {"job/cpuset.cpus.effective": "0-3,8\n"}, 5),
        (
            "3:cpu,cpuacct:/job",
            "cgroup none rw,cpu,cpuacct",
            {"job/cpu.cfs_quota_us": "300000\n", "job/cpu.cfs_period_us": "100000\n"},
            3,
        ),
        (
            "3:cpu,cpuacct:/job",
            "cgroup none rw,cpu,cpuacct",
            {"job/cpu.cfs_quota_us": "-1\n", "job/cpu.cfs_period_us": "100000\n"},
            64,
        ),
    ],
)
def test_the_cgroups_share(tmp_path, monkeypatch, member, kind, files, granted):
    mount = f"1 0 0:1 / {tmp_path}/groups rw - {kind}\n"
    files = {f"groups/{name}": text for name, text in files.items()}
    for name, text in {**files, "self/cgroup": member, "self/mountinfo": mount}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(topology, "PROC", str(tmp_path))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert processors.granted() == granted


@pytest.mark.linux("lists threads in /proc")
def test_threads_start_at_first_use_sleep_and_end(machine):
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    machine.holding(np.ones(MIB)).get()
    helpers = set(tasks.iterdir()) - before
    assert len(helpers) == 3
    assert comes_true(
        lambda: all(") S " in (task / "stat").read_text() for task in helpers), 30
    )
    cupy_pools.uninstall()
    assert comes_true(lambda: not helpers & set(tasks.iterdir()), 30)
