"""Host pages on the node and of the size that were asked for, or the next best.

Nodes are preferred and then checked, never bound: a bound node that fills up ends in the
OOM killer.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from cupy_pools._base.sizes import LARGEST_SIZE, MIB, format_size
from cupy_pools._linux import topology
from cupy_pools._linux.prefault import fits, populate_while_it_fits, running_on, stray_bytes
from cupy_pools._native.system import syscalls
from cupy_pools._portable.page_options import (
    Allocation,
    HugePages,
    NumaNode,
    PageOptions,
    closed_on_error,
    explain,
    page_name,
)

USUAL_HUGE_PAGE = 2 * MIB  # with base pages of 64 KiB, only reserved ones have this size


class Pages(PageOptions):
    """Makes host memory for one set of options, and remembers what was refused."""

    def __init__(
        self, numa_node: NumaNode = "auto", huge_pages: HugePages = "auto", strict: bool = False
    ) -> None:
        super().__init__(topology, numa_node, huge_pages, strict)

    def granularity(self, nbytes: int) -> int:
        """Return what a segment must be a multiple of to get reserved huge pages.

        These outrank the GPU's node, which nobody asked for.
        """
        if self._huge_page_size and not self._missing_huge_pages(nbytes):
            return self._huge_page_size
        return 1

    def map(
        self, nbytes: int, *, gpu_node: int | None, populate: bool
    ) -> syscalls.Mapping | None:
        """Return new private memory, or None if memory has run out."""
        if nbytes > LARGEST_SIZE:
            return None
        nodes = self._choose_nodes(gpu_node)
        if self._huge_page_size and (mapping := self._map_reserved(nbytes, nodes)):
            return mapping
        populate = populate or bool(nodes)
        if populate and not fits(nbytes, nodes):
            return None
        self._check_room(nbytes, nodes)
        huge = topology.transparent_page_size()
        alignment = huge if self._huge_pages and nbytes >= huge else 0
        try:
            mapping = syscalls.Mapping(nbytes, alignment=alignment)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            return None
        with closed_on_error(mapping):
            self._advise(mapping)
            if populate:
                with running_on([] if self._prefer(mapping, nodes) else nodes):
                    if not populate_while_it_fits(mapping, nodes):
                        mapping.close()
                        return None
                self._check_nodes(mapping.ptr, nbytes, nodes, may_move=True)
        return mapping

    def adopt(
        self, allocate: Callable[[], Allocation], nbytes: int, *, gpu_node: int | None
    ) -> Allocation | None:
        """Have the driver make the pages, under this thread's memory policy."""
        self._refuse_reserved("cudaHostAlloc")
        nodes = self._choose_nodes(gpu_node)
        if not fits(nbytes, nodes):
            return None
        self._check_room(nbytes, nodes)
        with self._thread_prefers(nodes):
            memory = allocate()
        try:
            if memory is not None:
                self._check_nodes(memory.ptr, nbytes, nodes, may_move=False)
        except BaseException:
            del memory  # or the traceback would keep it
            raise
        return memory

    def bind(self, mapping: syscalls.Mapping, *, gpu_node: int | None) -> None:
        """Say where a shared file's pages go. This must come before they are reserved."""
        self._refuse_reserved("shared memory")
        nodes = self._choose_nodes(gpu_node)
        self._check_room(mapping.size, nodes)
        self._advise(mapping)
        self._prefer(mapping, nodes)

    def populate(self, mapping: syscalls.Mapping) -> None:
        """Fault in a shared file's reserved pages, and keep their contents."""
        mapping.populate(0, mapping.size)
        if self._named_node in topology.usable_nodes():
            self._check_nodes(mapping.ptr, mapping.size, [self._named_node], may_move=True)

    def mark_disposable(self, mapping: syscalls.Mapping) -> None:
        """Let Linux take each page back if it runs short, until that page is next written."""
        with contextlib.suppress(OSError):  # they may be locked
            syscalls.madvise(mapping.ptr, mapping.size, syscalls.MADV_FREE)

    def _choose_nodes(self, gpu_node: int | None) -> list[int]:
        if self._node == "interleave":
            return topology.host_nodes()
        node = self._named_node
        # A policy from numactl is the user's word, and outranks "auto".
        if self.follows_gpu and not topology.has_policy():
            node = gpu_node
        if node is None:
            return []
        usable = topology.usable_nodes()
        if node in usable:
            return [node]
        cause = "has no memory"
        if node in topology.memory_nodes():
            cause = "is outside this process's cpuset (docker run --cpuset-mems)"
        reason = f"node {node} {cause}; the usable nodes are {usable}"
        self._refuse("numa_node", "unusable node", errno.EINVAL, reason)
        return [topology.nearest_usable_node(node)]

    def _prefer(self, mapping: syscalls.Mapping, nodes: list[int]) -> bool:
        if nodes:
            length = mapping.size + -mapping.size % mapping.page_size
            try:
                syscalls.mbind(mapping.ptr, length, _mode(nodes), nodes)
            except OSError as error:
                self._refuse("numa_node", "policy", *explain(error))
                return False
        return True

    @contextlib.contextmanager
    def _thread_prefers(self, nodes: list[int]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if nodes:
                try:
                    previous = syscalls.get_mempolicy()
                    syscalls.set_mempolicy(_mode(nodes), nodes)
                    undo.callback(syscalls.set_mempolicy, *previous)
                except OSError as error:
                    self._refuse("numa_node", "policy", *explain(error))
                    undo.enter_context(running_on(nodes))
            yield

    def _check_nodes(self, address: int, nbytes: int, nodes: list[int], may_move: bool) -> None:
        if len(nodes) != 1 or len(topology.usable_nodes()) == 1:
            return
        if "policy" in self._refusals:  # which is the cause, and has been told
            return
        strays = stray_bytes(address, nbytes, nodes[0], may_move, every_page=self.strict)
        if strays:
            self._refuse_strays(strays, nbytes, nodes[0])

    def _advise(self, mapping: syscalls.Mapping) -> None:
        if not self._huge_pages:
            with contextlib.suppress(OSError):  # a kernel that has none to turn off
                syscalls.madvise(mapping.ptr, mapping.size, syscalls.MADV_NOHUGEPAGE)
        elif mapping.size >= topology.transparent_page_size():
            try:
                syscalls.madvise(mapping.ptr, mapping.size, syscalls.MADV_HUGEPAGE)
                cause = "they are turned off" if topology.transparent_mode() == "never" else ""
            except OSError as error:
                cause = os.strerror(error.errno or 0)
            if cause:
                self._refusals.setdefault("transparent", f"No transparent huge pages: {cause}.")
        elif mapping.size >= USUAL_HUGE_PAGE and not self._huge_page_size:
            self._refusals.setdefault(
                "small segment",
                "No transparent huge pages for segments under "
                f"{page_name(topology.transparent_page_size())}, which is their size here. "
                f"huge_pages={page_name(USUAL_HUGE_PAGE)!r} takes reserved ones.",
            )

    def _missing_huge_pages(self, nbytes: int) -> int:
        node = self._named_node if self._named_node in topology.usable_nodes() else None
        free = topology.free_huge_pages(self._huge_page_size, node)
        return max(-(-nbytes // self._huge_page_size) - free, 0)

    def _map_reserved(self, nbytes: int, nodes: list[int]) -> syscalls.Mapping | None:
        size, node = self._huge_page_size, self._named_node
        if size not in topology.huge_page_sizes():
            reason = "this kernel has no such pages; `cupy-pools info` lists those it has"
            self._refuse("huge_pages", "huge pages", errno.EINVAL, reason)
        elif missing := self._missing_huge_pages(nbytes):
            node = node if node in topology.usable_nodes() else None
            reason = (
                f"too few are free{'' if node is None else f' on node {node}'} for "
                f"{format_size(nbytes)}. To reserve them: "
                f"`{reserve_command(size, missing, node)}`"
            )
            self._refuse("huge_pages", "huge pages", errno.ENOMEM, reason)
        elif nbytes % size:
            self._refuse_partial_page(nbytes)
        else:
            return self._take_reserved(nbytes, nodes)
        return None

    def _take_reserved(self, nbytes: int, nodes: list[int]) -> syscalls.Mapping | None:
        try:
            mapping = syscalls.Mapping(nbytes, huge_page_size=self._huge_page_size)
        except OSError as error:
            self._refuse("huge_pages", "huge pages", *explain(error))
            return None
        with closed_on_error(mapping):
            with running_on([] if self._prefer(mapping, nodes) else nodes):
                try:
                    # A cgroup's quota shows only now, and as SIGBUS to a plain write.
                    mapping.populate(0, nbytes)
                except OSError as error:
                    mapping.close()
                    self._refuse("huge_pages", "huge pages", *explain(error))
                    return None
            self._check_nodes(mapping.ptr, nbytes, nodes, may_move=False)
        return mapping


def reserve_command(page_size: int, more: int, node: int | None = None) -> str:
    count = topology.reserved_huge_pages(page_size, node) + more
    return f"echo {count} | sudo tee {topology.huge_page_folder(page_size, node)}/nr_hugepages"


def _mode(nodes: list[int]) -> int:
    return syscalls.MPOL_PREFERRED if len(nodes) == 1 else syscalls.MPOL_INTERLEAVE
