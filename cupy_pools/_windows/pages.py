"""Host pages on the node and of the size that were asked for, or the next best.

Windows takes a node as a preference, and cannot move a page. So the pages are checked.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator

from cupy_pools._base.sizes import LARGEST_SIZE, MIB, format_size
from cupy_pools._native.system import win_memory, win_nodes
from cupy_pools._native.system.syscalls import Mapping
from cupy_pools._portable.page_options import (
    Allocation,
    HugePages,
    NumaNode,
    PageOptions,
    closed_on_error,
    page_name,
)
from cupy_pools._windows import topology
from cupy_pools._windows.placement import placement_of

GRANT_LARGE_PAGES = "give this account 'Lock pages in memory' in secpol.msc, and sign in again"

_HEADROOM = 16 * MIB


def fits(nbytes: int) -> bool:
    """Tell whether this much can be populated, with its page tables and room to go on."""
    return nbytes + nbytes // 256 + _HEADROOM <= topology.available_memory()


class Pages(PageOptions):
    """Makes host memory for one set of options, and remembers what was refused.

    Large pages can never be paged out, so `huge_pages="auto"` takes none.
    """

    _remedy_for_a_full_node = "Free memory there, or use numa_node=None"

    def __init__(
        self, numa_node: NumaNode = "auto", huge_pages: HugePages = "auto", strict: bool = False
    ) -> None:
        super().__init__(topology, numa_node, huge_pages, strict)

    def granularity(self, nbytes: int) -> int:
        """Return what a segment must be a multiple of to get large pages."""
        size = self._huge_page_size
        return (
            size
            if size in topology.huge_page_sizes() and win_memory.enable_large_pages()
            else 1
        )

    def mark_disposable(self, mapping: Mapping) -> None:
        """Windows would go on charging for them, so nothing is gained."""

    def map(self, nbytes: int, *, gpu_node: int | None, populate: bool) -> Mapping | None:
        """Return new private memory, or None if memory has run out."""
        if nbytes > LARGEST_SIZE:
            return None
        node = self._choose_node(gpu_node)
        if self._huge_page_size and (mapping := self._map_large(nbytes, node)):
            return mapping
        populate = populate or node is not None
        if populate and not fits(nbytes):
            return None
        self._check_room(nbytes, [] if node is None else [node])
        try:
            mapping = win_memory.map_on_node(nbytes, node)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            return None
        if populate:
            self.populate(mapping, node)
        return mapping

    def adopt(
        self, allocate: Callable[[], Allocation], nbytes: int, *, gpu_node: int | None
    ) -> Allocation | None:
        """Have the driver make the pages, while this thread runs on their node."""
        self._refuse_reserved("cudaHostAlloc")
        node = self._choose_node(gpu_node)
        if not fits(nbytes):
            return None
        self._check_room(nbytes, [] if node is None else [node])
        with _running_on(node):
            memory = allocate()
        try:
            self._check_node(memory.ptr, nbytes, node)
        except BaseException:
            del memory  # or the traceback would keep it
            raise
        return memory

    def node_for_section(self, nbytes: int, *, gpu_node: int | None) -> int | None:
        node = self._choose_node(gpu_node)
        self._check_room(nbytes, [] if node is None else [node])
        return node

    def populate(self, mapping: Mapping, node: int | None) -> None:
        """Fault in the pages of a mapping that prefers `node`. An error closes it."""
        with closed_on_error(mapping):
            mapping.populate(0, mapping.size)
            self._check_node(mapping.ptr, mapping.size, node)

    def _choose_node(self, gpu_node: int | None) -> int | None:
        usable = topology.usable_nodes()
        if self._node == "interleave":
            if len(usable) == 1:
                return usable[0]
            reason = "Windows cannot interleave pages. Name a node, or use numa_node=None"
            self._refuse("numa_node", "policy", errno.EINVAL, reason)
        node = gpu_node if self.follows_gpu else self._named_node
        if node is None or node in usable:
            return node
        reason = f"node {node} has no memory; the usable nodes are {usable}"
        self._refuse("numa_node", "unusable node", errno.EINVAL, reason)
        return topology.nearest_usable_node(node)

    def _check_node(self, address: int, nbytes: int, node: int | None) -> None:
        if node is not None and len(topology.usable_nodes()) > 1:
            found = placement_of([(address, nbytes)], pinned=False).nodes
            if strays := sum(size for other, size in found.items() if other != node):
                self._refuse_strays(strays, nbytes, node)

    def _map_large(self, nbytes: int, node: int | None) -> Mapping | None:
        size, sizes = self._huge_page_size, topology.huge_page_sizes()
        if size not in sizes:
            reason = f"Windows gives {page_name(sizes[0]) if sizes else 'no large'} pages here"
            self._refuse("huge_pages", "huge pages", errno.EINVAL, reason)
        elif not win_memory.enable_large_pages():
            reason = f"large pages need a privilege. To get it, {GRANT_LARGE_PAGES}"
            self._refuse("huge_pages", "huge pages", errno.EPERM, reason)
        elif nbytes % size:
            self._refuse_partial_page(nbytes)
        else:
            return self._take_large(nbytes, node)
        return None

    def _take_large(self, nbytes: int, node: int | None) -> Mapping | None:
        try:
            mapping = win_memory.map_on_node(nbytes, node, huge_page_size=self._huge_page_size)
        except OSError as error:
            reason = f"Windows gave none for {format_size(nbytes)} ({error.strerror})"
            self._refuse("huge_pages", "huge pages", error.errno or 0, reason)
            return None
        self.populate(mapping, node)
        return mapping


@contextlib.contextmanager
def _running_on(node: int | None) -> Iterator[None]:
    """Unless told otherwise, Windows takes pages from the node of the thread's processor."""
    with contextlib.ExitStack() as undo:
        if node is not None and len(topology.usable_nodes()) > 1:
            with contextlib.suppress(OSError):  # the check of the pages tells of it
                previous = win_nodes.thread_processors()
                win_nodes.set_thread_processors(*win_nodes.node_processors(node))
                undo.callback(win_nodes.set_thread_processors, *previous)
        yield
