"""Faulting pages in, on the right node and short of the OOM killer."""

import contextlib
import errno
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cupy_pools._base.sizes import MIB
from cupy_pools._linux import processors, topology
from cupy_pools._linux.placement import page_nodes, placement_of
from cupy_pools._native.system import syscalls

# Others allocate too, so free memory is read again after each step of this size.
_STEP = 256 * MIB
_HEADROOM = 16 * MIB
# A full node spills long runs of pages, so looking at one in this many finds them.
_SPOT_CHECK = 61


def fits(nbytes: int, nodes: Sequence[int] = ()) -> bool:
    """Tell whether this much can be populated, with its page tables and room to go on."""
    needed = nbytes + nbytes // 256 + _HEADROOM
    if topology.nodes_without_cpus().intersection(nodes):  # which count only when named
        return needed <= topology.available_with(nodes)
    return needed <= topology.available_memory()


def populate_while_it_fits(mapping: syscalls.Mapping, nodes: Sequence[int] = ()) -> bool:
    # With base pages of 64 KiB, one fault takes a huge page that is larger than a step.
    huge = topology.transparent_page_size()
    step = huge if _STEP < huge <= mapping.size else _STEP
    for offset in range(0, mapping.size, step):
        remaining = mapping.size - offset
        if offset and not fits(remaining, nodes):
            return False
        try:
            if step == huge:  # or each thread would take and clear such a page of its own
                mapping.populate(offset, 1)
            mapping.populate(offset, min(remaining, step))
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            return False
    return True


def stray_bytes(address: int, nbytes: int, node: int, may_move: bool, every_page: bool) -> int:
    """Count what is on other nodes, after moving what can be moved.

    Linux leaves a preferred node sooner than drop its page cache. A move does drop it,
    and fails without calling the OOM killer.
    """
    page, end, strays = syscalls.PAGE_SIZE, address + nbytes, 0
    try:
        for start in range(address - address % page, end, _STEP):
            pages = np.arange(start, min(start + _STEP, end), page, dtype=np.uintp)
            if not every_page and len(_elsewhere(pages[::-_SPOT_CHECK].copy(), node)) == 0:
                continue
            pages = _elsewhere(pages, node)
            memory = topology.node_memory(node) if may_move and len(pages) else None
            if memory is not None and len(pages) * page + _HEADROOM <= memory[1]:
                targets = np.full(len(pages), node, np.intc)
                with contextlib.suppress(OSError):
                    syscalls.move_pages(pages, targets, np.empty_like(targets))
                pages = _elsewhere(pages, node)
            strays += len(pages) * page
    except OSError:
        found = placement_of([(address, nbytes)], pinned=False).nodes
        return sum(size for other, size in found.items() if other != node)
    return min(strays, nbytes)


def _elsewhere(pages: NDArray[np.uintp], node: int) -> NDArray[np.uintp]:
    found = page_nodes(pages)
    return np.compress((found >= 0) & (found != node), pages)


def running_on(nodes: list[int]) -> contextlib.AbstractContextManager[None]:
    """Keep this thread on a node: with no policy, pages land where they are first touched."""
    return processors.running_on(processors.of_node(nodes[0]) if len(nodes) == 1 else ())
