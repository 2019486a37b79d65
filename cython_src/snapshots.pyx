"""Copies of a pool's lists, each taken in one step."""

import gc

from .heap cimport Lane
from .nodes cimport Block
from .pool cimport DevicePool
from .segments cimport Segment


def live_blocks(DevicePool pool not None):
    """Return the address, size and stream of each block in use, oldest first."""
    cdef Block* block
    cdef list found = []
    collecting = gc.isenabled()
    gc.disable()  # a finalizer's free would change the list under the walk
    try:
        block = pool.heap.engine.in_use
        while block != NULL:
            found.append((block.address, block.size, (<Lane>block.arena.owner).stream.number))
            block = block.next
    finally:
        if collecting:
            gc.enable()
    found.reverse()
    return found


def segment_ranges(DevicePool pool not None):
    cdef Segment segment
    cdef list found = []
    for segment in list(pool.heap.segments):
        if segment.first != NULL:
            found.append((segment.first.address, segment.size))
    return found
