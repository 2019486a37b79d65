"""What a heap can do with segments that are made of pages. See Note [Calling out]."""

import threading

from libc.stdint cimport UINT32_MAX, uintptr_t

from .blocks cimport sever
from .nodes cimport FREE, SINGLE, SLACK, SMALL, Block, stock_nodes
from .segments cimport enrol, forget, is_idle, is_releasable, return_slack
from .slabs cimport close_empty_slabs

cdef size_t SMALLEST_PAGE = 1 << 21

cdef struct Hole:
    uintptr_t start
    uintptr_t end


cdef inline bint is_unused(Heap heap, Block* block, Lane only, unsigned int before) noexcept:
    return (
        (block.state == FREE or block.state == SLACK)
        and is_releasable(heap, block, only, before)
    )


cdef Hole next_hole(
    Heap heap, Segment segment, uintptr_t position, Lane only, unsigned int before
) noexcept:
    """Return the first unused range from `position` that could hold a page, or 0 to 0."""
    cdef Block* block = segment.first
    cdef Hole hole
    while block != NULL:
        if block.address < position or not is_unused(heap, block, only, before):
            block = block.after
            continue
        hole.start = block.address
        while block != NULL and is_unused(heap, block, only, before):
            hole.end = block.address + block.size
            block = block.after
        if block == NULL:  # a segment's last page is mapped whole, whatever its size
            hole.end += -hole.end % SMALLEST_PAGE
        if hole.end - hole.start >= SMALLEST_PAGE:
            return hole
    return Hole(0, 0)


cdef Block* block_at(Segment segment, uintptr_t address) noexcept:
    cdef Block* block = segment.first
    while block != NULL and block.address + block.size <= address:
        block = block.after
    return block


cdef Segment cut(Heap heap, Segment segment, memory, uintptr_t address):
    """Make a segment of all from a page's start. Return it, or None if that is in use."""
    cdef Segment upper = Segment()
    cdef Block* block
    upper.streams = heap.streams
    lower_memory, upper_memory = memory.halves(address)
    # Nothing calls out from here on.
    block = block_at(segment, address)
    if segment.memory is not memory or block == NULL or not stock_nodes(&heap.engine):
        return None
    if block.state == SLACK:
        if not is_releasable(heap, block, None, UINT32_MAX):
            return None
        return_slack(heap, block)
        block = block_at(segment, address)
    if block.state != FREE and block.address != address:
        return None
    heap.segments[upper] = None
    upper.first = sever(&heap.engine, block, address)
    upper.address = address
    upper.size = segment.address + segment.size - address
    segment.size -= upper.size
    segment.memory, upper.memory = lower_memory, upper_memory
    memory.owns_pages = False
    lower_memory.owns_pages = upper_memory.owns_pages = True
    return upper


cdef int detach_from(Heap heap, Segment segment, Lane only, unsigned int before) except -1:
    cdef Hole hole = Hole(0, 0)
    cdef uintptr_t start, end
    while segment is not None:
        hole = next_hole(heap, segment, hole.end, only, before)
        if hole.end == 0:
            break
        memory = segment.memory
        start, end = memory.pages_within(hole.start, hole.end)
        if start < end and start != segment.address:
            segment = cut(heap, segment, memory, start)
            memory = None if segment is None else segment.memory
        if start < end and memory is not None and end < segment.address + segment.size:
            segment = cut(heap, segment, memory, end)
    return 0


cdef int detach_idle_pages(Heap heap, Lane only, unsigned int before) except -1:
    """Make a segment of each run of idle pages, so that it can be released like any other."""
    cdef Lane lane
    for lane in heap.lanes.values():
        if only is None or lane is only:
            close_empty_slabs(&heap.engine, &lane.arena)
    for segment in list(heap.segments):
        detach_from(heap, segment, only, before)
    return 0


def bytes_in_idle_pages(Heap heap not None, size_t large_page):
    """Return what could be released if this heap's segments were made of pages."""
    cdef Segment segment
    cdef Hole hole
    cdef size_t total = 0, page, start, end
    for segment in heap.segments:
        page = SMALLEST_PAGE if segment.first.tier == SMALL else large_page
        hole = next_hole(heap, segment, 0, None, UINT32_MAX)
        while hole.end:
            start, end = hole.start - segment.address, hole.end - segment.address
            start += -start % page
            end = segment.size if end >= segment.size else end - end % page
            total += max(start, end) - start
            hole = next_hole(heap, segment, hole.end, None, UINT32_MAX)
    return total


def nearest_idle_segment(Heap heap not None, size_t size, size_t most_growth):
    """Return the large idle segment that is nearest in size, within a factor of two."""
    cdef Segment segment, best = None
    cdef size_t gap, best_gap = 0
    for segment in list(heap.segments):
        if segment.first == NULL or segment.first.tier != SINGLE:
            continue
        if not segment.size // 2 <= size <= segment.size + most_growth:
            continue
        gap = max(size, segment.size) - min(size, segment.size)
        if best is None or gap < best_gap:
            if is_idle(heap, segment, None, UINT32_MAX) and size <= segment.memory.largest_size:
                best, best_gap = segment, gap
    return best


cdef bint resize(
    Heap heap, Lane lane, Segment donor, size_t size, unsigned int before
) except -1:
    """Replace an idle segment by one of this size. If that fails, it may still be gone."""
    cdef Segment segment = Segment()
    cdef size_t in_flight
    segment.streams = heap.streams
    segment.address = donor.address
    segment.size = size
    call = (segment, threading.get_ident())
    if not is_idle(heap, donor, None, before) or size > donor.size + heap.room():
        return False
    if size > donor.memory.largest_size:
        return False
    in_flight = max(size, donor.size)
    heap.calls_in_flight.add(call)
    memory = forget(heap, donor)
    heap.bytes_in_flight += in_flight
    heap.driver_releases += 1
    try:
        segment.memory = heap.source.resize(memory, size)
    finally:
        memory = None
        heap.bytes_in_flight -= in_flight
        heap.calls_in_flight.remove(call)
    return segment.memory is not None and enrol(heap, lane, segment, SINGLE)
