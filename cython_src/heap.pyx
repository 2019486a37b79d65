"""One device's memory: its segments, and the lanes that own their free blocks.

Note [Lanes]
A dropped block may still be in use by queued kernels, so it returns to the lane of the
stream that allocated it. The shared arena holds what no kernel can be using: memory
that is new, or was dropped before a barrier. Any lane may take from it.

Note [Calling out]
Any Python call or new container can run finalizers or switch threads, and so re-enter
the heap. Lists and counters are consistent at each such point, and no free block's
pointer is kept across one. Snapshots are taken with `list(x)`: before Python 3.12,
`x.copy()` and `x[:]` can collect garbage after they have read the length.

Overwriting an attribute can call out too. Cython up to 3.3.0 finalises the old value
while the attribute still points to it, so a local `_displaced` keeps it alive until then.
"""

import threading
import weakref
from operator import itemgetter

cimport cython
from cpython.pylifecycle cimport Py_IsInitialized
from cpython.ref cimport Py_INCREF
from libc.stdint cimport SIZE_MAX, UINT32_MAX, uint32_t

from .blocks cimport (
    Search,
    add_segment,
    carve,
    find,
    find_overlooked,
    give_back,
    reassign,
    remove_segment,
    transfer,
)
from .nodes cimport (
    FREE,
    IN_USE,
    LARGE,
    LARGEST_SLOT,
    RESERVE,
    SLOT,
    SMALL,
    free_chunks,
    push,
    stock_nodes,
    unlink,
)
from .slabs cimport close_empty_slabs, give_back_slot, open_slab, slab_size, take_slot
from .streams cimport is_inherited

cdef size_t LARGEST_SEGMENT = <size_t>1 << 47

# A split segment cannot be released while one piece lives, so a large block is not cut
# for a request that is many times smaller while the driver can still supply memory.
cdef size_t LARGEST_SPLIT_RATIO = 8

SMALL_TIER, LARGE_TIER, RESERVE_TIER = <int>SMALL, <int>LARGE, <int>RESERVE
LARGE_REQUEST = <int>SMALLEST_LARGE


cdef inline Search* plan(
    Search* search, Arena* arena, int tier, size_t size, size_t ceiling, uint32_t before
) noexcept:
    """Write the searches of one arena, and return where the next arena's go."""
    if arena.bins[tier].levels:
        search[0] = Search(&arena.bins[tier], size, ceiling, before)
        search += 1
    if arena.bins[<int>RESERVE].levels:  # which is there to be split
        search[0] = Search(&arena.bins[<int>RESERVE], size, SIZE_MAX, before)
        search += 1
    return search


@cython.final
cdef class Lane:
    def __cinit__(self, StreamState stream):
        self.stream = stream
        self.arena.owner = <void*>self


@cython.final
@cython.no_gc
cdef class Segment:
    def __dealloc__(self):
        # A forked child must not call CUDA, and at exit other threads may still run.
        if self.memory is not None and (is_inherited(self.streams) or not Py_IsInitialized()):
            Py_INCREF(self.memory)


@cython.final
cdef class Heap:
    def __cinit__(self, Streams streams, source):
        self.streams = streams
        self.source = source
        self.source_is_idle = source.is_idle
        self.segments = {}
        self.lanes = {}
        self.calls_in_flight = set()

    def __dealloc__(self):
        free_chunks(&self.engine)

    cdef Lane lane_of(self, StreamState stream):
        cdef Lane lane = self.recent_lane
        if lane is None or lane.stream is not stream:
            lane = self.lanes.get(stream)
            if lane is None:
                lane = self.add_lane(stream, Lane(stream))
            _displaced = self.recent_lane
            self.recent_lane = lane
        return lane

    cdef Lane add_lane(self, key, Lane lane):
        cdef Lane other
        if <size_t>len(self.lanes) >= self.lanes_to_sweep_at:
            self.sweep_lanes()
        # A lone stream merges with shared neighbours, so that its memory is one list.
        # Two would take a reserve from each other, at a barrier each time.
        if self.lanes_made == 0:
            lane.arena.absorbs = &self.shared
        elif self.lanes_made == 1:
            for other in self.lanes.values():
                other.arena.absorbs = NULL
        self.lanes_made += 1
        return self.lanes.setdefault(key, lane)

    cdef int sweep_lanes(self) except -1:
        """Drop the empty lanes that no call in progress, graph or other lane holds."""
        cdef Lane lane
        for key in list(self.lanes):
            lane = self.lanes.get(key)
            if lane is None:
                continue
            survivor = weakref.ref(lane)
            if lane.arena.taken == 0 and lane.arena.free_bytes == 0:
                del self.lanes[key]
                lane = None
                lane = survivor()
                if lane is not None:
                    self.lanes[key] = lane
        self.lanes_to_sweep_at = 2 * len(self.lanes) + 16
        return 0

    cdef Block* cut(self, Lane lane, size_t size, int tier, size_t ceiling) noexcept:
        cdef Search searches[6]
        cdef Search* search = searches
        cdef Block* block = NULL
        cdef int count, i
        search = plan(search, &lane.arena, tier, size, ceiling, UINT32_MAX)
        if lane.borrows_before:
            search = plan(search, &lane.home.arena, tier, size, ceiling, lane.borrows_before)
        count = plan(search, &self.shared, tier, size, ceiling, UINT32_MAX) - searches
        for i in range(count):
            block = find(&self.engine, &searches[i])
            if block != NULL:
                break
        else:
            # The alternative is a driver call, so a full search is cheap by comparison.
            for i in range(count):
                block = find_overlooked(&self.engine, &searches[i])
                if block != NULL:
                    break
            else:
                return NULL
        if lane.borrows_before and block.arena == &lane.home.arena:
            lane.has_borrowed = True
        carve(&self.engine, block, size, &lane.arena)
        return block

    cdef Block* take(self, Lane lane, size_t size) noexcept:
        """Return a block from the cache, or NULL."""
        cdef Block* block = NULL
        self.engine.steps = 0
        if size > LARGEST_SEGMENT or not stock_nodes(&self.engine):
            return NULL
        if size >= SMALLEST_LARGE:
            return self.lend(self.cut(lane, size, LARGE, size * LARGEST_SPLIT_RATIO))
        # A capture takes no slots: its graph would hold a whole slab for each size.
        if size <= LARGEST_SLOT and lane.home is None:
            block = take_slot(&self.engine, &lane.arena, size)
            if block == NULL:
                block = self.cut(lane, slab_size(size), SMALL, SIZE_MAX)
                if block != NULL:
                    open_slab(&self.engine, block, size)
                    block = take_slot(&self.engine, &lane.arena, size)
        if block == NULL:
            block = self.cut(lane, size, SMALL, SIZE_MAX)
        return self.lend(block)

    cdef Block* take_from_tier(self, Lane lane, size_t size, int tier) noexcept:
        """Return any block of one tier that is large enough, or NULL."""
        self.engine.steps = 0
        if size > LARGEST_SEGMENT or not stock_nodes(&self.engine):
            return NULL
        return self.lend(self.cut(lane, size, tier, SIZE_MAX))

    cdef Block* lend(self, Block* block) noexcept:
        if block != NULL:
            block.state = IN_USE
            block.untouched = block.epoch == 0
            block.epoch = self.streams.epoch
            push(&self.engine.in_use, block)
            self.live_bytes += block.size
            self.live_blocks += 1
        return block

    cdef void retire(self, Block* block) noexcept:
        """End a block's use. The caller then parks it or puts it back."""
        unlink(&self.engine.in_use, block)
        block.epoch = self.streams.epoch
        block.marked = False
        self.live_bytes -= block.size
        self.live_blocks -= 1

    cdef void put_back(self, Block* block) noexcept:
        if block.tier == SLOT:
            give_back_slot(&self.engine, block)
            return
        if (<Lane>block.arena.owner).home is not None:
            if (<Lane>block.arena.owner).graph is None:
                reassign(block, &(<Lane>block.arena.owner).home.arena)
        give_back(&self.engine, block)

    cpdef size_t room(self) noexcept:
        """Return how much more may be reserved under the limit."""
        cdef size_t spoken_for = self.reserved_bytes + self.bytes_in_flight
        if self.limit == 0:
            return LARGEST_SEGMENT
        return min(self.limit - min(spoken_for, self.limit), LARGEST_SEGMENT)

    cdef bint grow(self, Lane lane, size_t size, int tier) except -1:
        """Add a segment that `lane` can use. Return False if there is no room."""
        cdef Segment segment = Segment()
        cdef Arena* arena = &self.shared if self.source_is_idle else &lane.arena
        cdef size_t address
        segment.streams = self.streams
        segment.size = size
        call = (segment, threading.get_ident())
        if size > self.room():
            return False
        self.calls_in_flight.add(call)
        self.bytes_in_flight += size
        try:
            segment.memory = self.source.acquire(size)
            if segment.memory is None:
                return False
            address = segment.memory.ptr
        finally:
            self.bytes_in_flight -= size
            self.calls_in_flight.remove(call)
        if not stock_nodes(&self.engine):
            raise MemoryError("no host memory is left for the pool's own books")
        self.segments[segment] = None
        segment.first = add_segment(&self.engine, arena, address, size, tier)
        if not self.source_is_idle:
            segment.first.epoch = self.streams.epoch  # a barrier under way does not cover it
        self.reserved_bytes += size
        self.small_segment_bytes += size if tier == SMALL else 0
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self.driver_allocations += 1
        return True

    cdef int share(self, unsigned int before) except -1:
        """Offer every stream what was dropped before the barrier at epoch `before`."""
        cdef Lane lane
        for lane in self.lanes.values():
            if lane.graph is None:
                close_empty_slabs(&self.engine, &lane.arena)
                transfer(&self.engine, &lane.arena, &self.shared, before)
        return 0

    cdef bint is_idle(self, Segment segment, Lane only, unsigned int before) noexcept:
        cdef Block* block = segment.first
        cdef bint wanted = only is None
        while block != NULL:
            if block.state != FREE or block.epoch >= before:
                return False
            if block.arena != &self.shared:
                if (<Lane>block.arena.owner).graph is not None:
                    return False
                if only is not None and block.arena != &only.arena:
                    return False
                wanted = True
            block = block.after
        return wanted

    cdef size_t release(self, Lane only, size_t wanted, unsigned int before) except? 0:
        """Return idle segments to the source, largest first, until `wanted` bytes went."""
        cdef Lane lane
        cdef Segment segment
        cdef size_t released = 0
        for lane in self.lanes.values():
            if only is None or lane is only:
                close_empty_slabs(&self.engine, &lane.arena)
        idle = [
            (segment.size, segment)
            for segment in list(self.segments)
            if self.is_idle(segment, only, before)
        ]
        for _, segment in sorted(idle, key=itemgetter(0), reverse=True):
            if released >= wanted:
                break
            call = (segment, threading.get_ident())
            # Each release lets other threads run, which may take or release the rest.
            if segment.first == NULL or not self.is_idle(segment, only, before):
                continue
            self.calls_in_flight.add(call)
            del self.segments[segment]
            self.small_segment_bytes -= segment.size if segment.first.tier == SMALL else 0
            remove_segment(&self.engine, segment.first)
            segment.first = NULL
            self.reserved_bytes -= segment.size
            self.bytes_in_flight += segment.size
            _displaced = segment.memory
            segment.memory = None
            _displaced = None
            self.bytes_in_flight -= segment.size
            self.driver_releases += 1
            self.calls_in_flight.remove(call)
            released += segment.size
        self.sweep_lanes()
        return released

    cdef memory_at(self, size_t address):
        cdef Segment segment
        for segment in self.segments:
            if segment.first.address <= address < segment.first.address + segment.size:
                return segment.memory
