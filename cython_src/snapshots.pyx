"""Copies of a pool's lists, each taken in one step."""

from .collector cimport pause_collector, resume_collector
from .heap cimport Lane
from .nodes cimport IN_USE, PARKED, SLAB, SLACK, SLOT, Block, Slab, slab_in, slab_of
from .pool cimport DevicePool
from .segments cimport Segment


def live_blocks(DevicePool pool not None):
    """Return the address, size and stream of each block in use, oldest first."""
    cdef Block* block
    cdef list found = []
    cdef bint collecting = pause_collector()
    try:
        block = pool.heap.engine.in_use
        while block != NULL:
            found.append((block.address, block.size, (<Lane>block.arena.owner).stream.number))
            block = block.next
    finally:
        resume_collector(collecting)
    found.reverse()
    return found


def segment_ranges(DevicePool pool not None):
    cdef Segment segment
    cdef list found = []
    for segment in list(pool.heap.segments):
        if segment.first != NULL:
            found.append((segment.first.address, segment.size))
    return found


def segment_blocks(DevicePool pool not None):
    """Return for each segment the size and state of its blocks, in address order.

    A state is "live", "free", "slack" or "held". A slab counts as one block for each state.
    """
    cdef Segment segment
    cdef Block* block
    cdef list found = []
    cdef list blocks
    cdef bint collecting = pause_collector()
    try:
        parked = parked_slot_bytes(pool)
        for segment in pool.heap.segments:
            blocks = []
            block = segment.first
            while block != NULL:
                if block.state == SLAB:
                    blocks += slab_parts(slab_in(block), parked.get(block.address, 0))
                else:
                    blocks.append((block.size, state_of(block)))
                block = block.after
            if blocks:
                found.append(blocks)
    finally:
        resume_collector(collecting)
    return found


cdef dict parked_slot_bytes(DevicePool pool):
    """By the address of their slab."""
    cdef dict found = {}
    cdef Block* block = pool.heap.engine.parked
    while block != NULL:
        if block.tier == SLOT:
            address = slab_of(block).block.address
            found[address] = found.get(address, 0) + block.size
        block = block.next
    return found


cdef list slab_parts(Slab* slab, size_t parked):
    cdef size_t taken = <size_t>slab.taken * slab.slot_size
    parts = [
        (taken - parked, "live"),
        (parked, "held"),
        (slab.block.size - taken, state_of(slab.block)),
    ]
    return [part for part in parts if part[0]]


cdef str state_of(Block* block):
    if block.state == IN_USE:
        return "live"
    if block.state == SLACK:
        return "slack"
    if block.state == PARKED:
        return "held"
    if block.arena.owner != NULL and (<Lane>block.arena.owner).graph is not None:
        return "held"
    return "free"
