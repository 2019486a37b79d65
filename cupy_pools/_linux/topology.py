"""What Linux says about nodes, huge pages and free memory. Any of its files may be missing."""

import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from cupy_pools._native.system import syscalls

NODES = "/sys/devices/system/node"
HUGETLB = "/sys/kernel/mm/hugepages"
TRANSPARENT = "/sys/kernel/mm/transparent_hugepage"
PCI_DEVICES = "/sys/bus/pci/devices"
PROC = "/proc"

_NO_LIMIT = 1 << 62
# The first Linux to copy pinned pages at a fork. Before it they become copy-on-write, so the
# parent's next write moves its array to new pages, and the GPU keeps the old ones.
_FORKS_PINNED_PAGES, _FORKS_PINNED_RESERVED_PAGES = (5, 9), (5, 12)


def read(path: str, *, short: bool = False) -> str:
    """Return a kernel file's text, or nothing. One read gets the whole of a `short` one."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            text = os.read(descriptor, 16384)
            while not short and (part := os.read(descriptor, 16384)):
                text += part
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return text.decode(errors="surrogateescape")


def _number(path: str, default: int = 0) -> int:
    try:
        return int(read(path, short=True))
    except ValueError:
        return default


def _field(text: str, name: str) -> int:
    """Return the number after `name` in a table such as meminfo, or 0."""
    start = text.find(name)
    return 0 if start < 0 else int(text[start + len(name) :].split(None, 1)[0])


def parse_list(text: str) -> list[int]:
    """Expand a list such as 0-2,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [n for first, last in spans for n in range(int(first), int(last or first) + 1)]


def online_nodes() -> list[int]:
    """Return every node, with or without memory; none if the kernel does not tell."""
    return parse_list(read(f"{NODES}/online"))


def memory_nodes() -> list[int]:
    return parse_list(read(f"{NODES}/has_memory")) or online_nodes()


def usable_nodes() -> list[int]:
    """Return the nodes that have memory and are in this thread's cpuset."""
    try:
        return syscalls.allowed_nodes()
    except OSError:
        listed = re.search(r"Mems_allowed_list:(.*)", read(f"{PROC}/self/status"))
    nodes = memory_nodes() or [0]
    allowed = parse_list(listed[1]) if listed else nodes
    return [node for node in nodes if node in allowed] or nodes


def thread_policy() -> tuple[int, list[int]]:
    """Return the mode and nodes that `numactl` or a launcher has set, if that can be told."""
    try:
        return syscalls.get_mempolicy()
    except OSError:
        return syscalls.MPOL_DEFAULT, []


def has_policy() -> bool:
    """Its nodes do not tell: the policy of `numactl --localalloc` names none."""
    return thread_policy()[0] != syscalls.MPOL_DEFAULT


def node_cpus(node: int) -> list[int]:
    return parse_list(read(f"{NODES}/node{node}/cpulist"))


@functools.cache
def nodes_without_cpus() -> frozenset[int]:
    """Such a node is a GPU's own memory, as on Grace Hopper, or another tier."""
    return frozenset(node for node in online_nodes() if not node_cpus(node))


def host_nodes() -> list[int]:
    """Return the usable nodes that host memory may go to unasked."""
    usable = usable_nodes()
    return [node for node in usable if node not in nodes_without_cpus()] or usable


def nearest_usable_node(node: int) -> int:
    row = map(int, read(f"{NODES}/node{node}/distance").split())
    distances = dict(zip(online_nodes(), row, strict=False))
    return min(host_nodes(), key=lambda other: (other != node, distances.get(other, 255)))


def gpu_node(pci_bus_id: str) -> int | None:
    """Return the node of a PCI device, named as CUDA or NVML does, or None if unknown."""
    match = re.fullmatch(r"(?:([0-9a-f]+):)?(\w\w:\w\w\.\d)", pci_bus_id.strip("\0 \n").lower())
    if match is None:
        return None
    node = _number(f"{PCI_DEVICES}/{int(match[1] or '0', 16):04x}:{match[2]}/numa_node", -1)
    return None if node < 0 else node


def transparent_mode() -> str | None:
    """Return always, madvise or never; None if the kernel does not tell."""
    match = re.search(r"\[(\w+)\]", read(f"{TRANSPARENT}/enabled"))
    return match[1] if match else None


@functools.cache
def transparent_page_size() -> int:
    """It is what one page of 8-byte page table entries maps."""
    return _number(f"{TRANSPARENT}/hpage_pmd_size", syscalls.PAGE_SIZE**2 // 8)


def huge_page_sizes() -> list[int]:
    try:
        names = " ".join(os.listdir(HUGETLB))
    except OSError:
        return []
    return sorted(int(size) << 10 for size in re.findall(r"hugepages-(\d+)kB", names))


def huge_page_folder(page_size: int, node: int | None = None) -> str:
    parent = HUGETLB if node is None else f"{NODES}/node{node}/hugepages"
    return f"{parent}/hugepages-{page_size >> 10}kB"


def reserved_huge_pages(page_size: int, node: int | None = None) -> int:
    return _number(f"{huge_page_folder(page_size, node)}/nr_hugepages")


def free_huge_pages(page_size: int, node: int | None = None) -> int:
    """Count the pages that a new mapping could get, on one node or on all usable ones."""
    folder = huge_page_folder(page_size)
    free = _number(f"{folder}/free_hugepages")
    on_nodes = sum(
        _number(f"{huge_page_folder(page_size, each)}/free_hugepages", free)
        for each in (usable_nodes() if node is None else [node])
    )
    unpromised = free - _number(f"{folder}/resv_hugepages")
    on_demand = _number(f"{folder}/nr_overcommit_hugepages")
    on_demand -= _number(f"{folder}/surplus_hugepages")
    return max(min(on_nodes, unpromised), 0) + max(on_demand, 0)


def node_memory(node: int) -> tuple[int, int] | None:
    """Return a node's total and available bytes. Page cache is available."""
    text = read(f"{NODES}/node{node}/meminfo")
    if not text:
        return None
    total = _field(text, "MemTotal:") << 10
    free = sum(_field(text, name) for name in ("MemFree:", "Active(file):", "Inactive(file):"))
    free += _field(text, "SReclaimable:") // 2
    # The kernel keeps its high watermark, of which each node has its share.
    kept = _number(f"{PROC}/sys/vm/min_free_kbytes") * 3 // 2 * total // physical_memory()
    return total, max(free - kept, 0) << 10


class _Cgroup(NamedTuple):
    limits: list[str]
    usage: str
    statistics: str
    prefix: str

    def limit(self) -> int:
        return min(_number(path, _NO_LIMIT) for path in self.limits)

    def room(self, at_most: int) -> int:
        limit = self.limit()
        if limit >= _NO_LIMIT:
            return at_most
        room = limit - _number(self.usage)
        if room < at_most:
            text = read(self.statistics)
            for reclaimable in ("inactive_file", "active_file", "slab_reclaimable"):
                room += _field(text, f"\n{self.prefix}{reclaimable} ")
        return max(min(room, limit, at_most), 0)


def cgroup_folders(controller: str) -> tuple[bool, list[str]]:
    """Return whether it is of version 1, and our group with its visible ancestors."""
    membership = read(f"{PROC}/self/cgroup", short=True)
    version_1 = re.search(
        rf"^\d+:(?:\w+,)*{controller}(?:,\w+)*:(.*)", membership, re.MULTILINE
    )
    member = version_1 or re.search(r"^0::(.*)", membership, re.MULTILINE)
    if member is None:
        return False, []
    kind = rf"cgroup \S+ \S*\b{controller}\b" if version_1 else "cgroup2 "
    mounts = read(f"{PROC}/self/mountinfo")
    folders: list[str] = []
    for mount in re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .*- {kind}", mounts, re.MULTILINE):
        root, top = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), s) for s in mount)
        steps = os.path.relpath(member[1], root).split("/")
        if steps[0] in (".", ".."):  # a container sees its own group as the top
            steps = []
        found = ["/".join([top, *steps[:depth]]) for depth in range(len(steps) + 1)]
        folders = max(folders, found, key=len)
    return version_1 is not None, folders


@functools.lru_cache(maxsize=1)
def _find_cgroups(membership: str) -> list[_Cgroup]:
    """`membership` is the cache's key, since a process can be moved."""
    version_1, folders = cgroup_folders("memory")
    # Above `high` nothing is killed, but a job that has pinned its pages is slowed to a crawl.
    limits = ["limit_in_bytes"] if version_1 else ["max", "high"]
    usage = "usage_in_bytes" if version_1 else "current"
    return [
        _Cgroup(
            [f"{folder}/memory.{name}" for name in limits],
            f"{folder}/memory.{usage}",
            f"{folder}/memory.stat",
            "total_" if version_1 else "",
        )
        for folder in folders
    ]


def _cgroups() -> list[_Cgroup]:
    return _find_cgroups(read(f"{PROC}/self/cgroup", short=True))


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def fork_parts_pinned_pages(is_reserved: bool) -> bool:
    needed = _FORKS_PINNED_RESERVED_PAGES if is_reserved else _FORKS_PINNED_PAGES
    return kernel_version() < needed


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * syscalls.PAGE_SIZE


@functools.cache
def _memory_node_count() -> int:
    return len(memory_nodes())


def _confined_memory(named: Sequence[int] = ()) -> tuple[int, int]:
    """Return total and available bytes on the host's nodes, or those of `--membind`."""
    if _memory_node_count() > 1:
        mode, bound = thread_policy()
        nodes = bound if mode & 0xFF == syscalls.MPOL_BIND else host_nodes()
        nodes = list({*nodes, *named})
        if len(nodes) < _memory_node_count():
            known = [memory for memory in map(node_memory, nodes) if memory]
            if known:
                return sum(total for total, _ in known), sum(free for _, free in known)
    return _NO_LIMIT, _NO_LIMIT


def total_memory() -> int:
    """Return the most that this process could ever hold."""
    limits = [group.limit() for group in _cgroups()]
    return min(physical_memory(), _confined_memory()[0], *limits)


def available_memory() -> int:
    """Return what this process can take now without swapping or meeting the OOM killer."""
    return available_with([])


def available_with(nodes: Sequence[int]) -> int:
    """The same, counting these nodes too."""
    text = read(f"{PROC}/meminfo", short=True)
    if "MemAvailable:" in text:
        available = _field(text, "MemAvailable:") << 10
    else:
        available = physical_memory()  # unknown, which must not read as none
    available = min(available, _confined_memory(nodes)[1])
    for group in _cgroups():
        available = group.room(available)
    return available
