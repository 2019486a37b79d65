cimport cython

from .nodes cimport Arena, Block, Engine
from .streams cimport Streams, StreamState


cdef enum:
    SMALLEST_LARGE = 1048576


@cython.final
cdef class Lane:
    cdef Arena arena
    cdef StreamState stream
    # The rest is for the lane that a stream has within one capture.
    cdef Lane home
    cdef object graph  # None again once the graph is gone
    cdef unsigned int borrows_before  # it may take what its home dropped before this
    cdef bint has_borrowed
    cdef object __weakref__


@cython.final
@cython.no_gc
cdef class Segment:
    cdef object memory
    cdef Streams streams
    cdef Block* first
    cdef size_t size


@cython.final
cdef class Heap:
    cdef Engine engine
    cdef Arena shared
    cdef Streams streams
    cdef object source
    cdef bint source_is_idle
    cdef dict segments
    cdef dict lanes
    cdef Lane recent_lane
    cdef size_t lanes_to_sweep_at
    cdef readonly size_t lanes_made
    cdef readonly set calls_in_flight  # of (segment, thread)
    cdef size_t bytes_in_flight
    cdef public size_t limit
    cdef readonly size_t reserved_bytes
    cdef readonly size_t small_segment_bytes
    cdef readonly size_t live_bytes
    cdef readonly size_t live_blocks
    cdef size_t peak_reserved_bytes
    cdef readonly size_t driver_allocations
    cdef readonly size_t driver_releases

    cdef Lane lane_of(self, StreamState stream)
    cdef Lane add_lane(self, key, Lane lane)
    cdef int sweep_lanes(self) except -1
    cdef Block* cut(self, Lane lane, size_t size, int tier, size_t ceiling) noexcept
    cdef Block* take(self, Lane lane, size_t size) noexcept
    cdef Block* take_from_tier(self, Lane lane, size_t size, int tier) noexcept
    cdef Block* lend(self, Block* block) noexcept
    cdef void retire(self, Block* block) noexcept
    cdef void put_back(self, Block* block) noexcept
    cpdef size_t room(self) noexcept
    cdef bint grow(self, Lane lane, size_t size, int tier) except -1
    cdef int share(self, unsigned int before) except -1
    cdef bint is_idle(self, Segment segment, Lane only, unsigned int before) noexcept
    cdef size_t release(self, Lane only, size_t wanted, unsigned int before) except? 0
    cdef memory_at(self, size_t address)
