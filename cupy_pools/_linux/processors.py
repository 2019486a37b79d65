"""The processors of a thread, of a node and of the cgroup."""

import contextlib
import os
from collections.abc import Collection, Iterator

from cupy_pools._linux import topology


def allowed() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0))


def of_node(node: int) -> frozenset[int]:
    return frozenset(topology.node_cpus(node))


def shared_cache_bytes() -> int:
    """Return the size of one third-level cache, or 0 if that is unknown."""
    text = topology.read("/sys/devices/system/cpu/cpu0/cache/index3/size").strip()
    return 1024 * int(text[:-1]) if text[:-1].isdecimal() else 0


def granted() -> int:
    """Return how many the job may keep busy on this machine, by its cpuset and its quota."""
    counts = [os.cpu_count() or 1]
    for folder in topology.cgroup_folders("cpuset")[1]:
        for name in ("cpus.effective", "effective_cpus"):
            counts += [len(topology.parse_list(topology.read(f"{folder}/cpuset.{name}")))]
    for folder in topology.cgroup_folders("cpu")[1]:
        names = ("max", "cfs_quota_us", "cfs_period_us")  # of version 2, and of version 1
        words = " ".join(topology.read(f"{folder}/cpu.{name}") for name in names).split()
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            counts += [max(int(words[0]) // int(words[1]), 1)]
    return min(filter(None, counts))


@contextlib.contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """Keep this thread to those of them that it may use, if there are any."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            if cpus:
                previous = os.sched_getaffinity(0)
                os.sched_setaffinity(0, previous.intersection(cpus))
                undo.callback(os.sched_setaffinity, 0, previous)
        yield
