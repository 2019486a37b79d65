cimport cython
from cpython.pylifecycle cimport Py_IsInitialized
from libc.stdint cimport uintptr_t

from .addresses cimport AddressTable
from .heap cimport Heap, Lane
from .holds cimport Holds
from .nodes cimport Block
from .streams cimport Streams, StreamState, ThreadState, is_inherited


@cython.final
cdef class DevicePool:
    cdef readonly int device
    cdef readonly Heap heap
    cdef readonly Holds holds
    cdef readonly object supply
    cdef readonly Streams streams
    cdef bint protect_graphs
    cdef list observers
    cdef dict marks
    cdef AddressTable raw_blocks
    cdef size_t peak_live_bytes
    cdef size_t allocations
    cdef size_t cache_misses
    cdef size_t search_steps
    cdef size_t free_blocks_seen

    cdef Block* allocate(self, size_t size) except NULL
    cdef Block* allocate_with_care(self, size_t size) except NULL
    cdef Lane choose_lane(self, ThreadState thread, StreamState stream)
    cdef list graphs_begun_by(self, ThreadState thread)
    cdef Block* refill(self, Lane lane, size_t size) except NULL
    cdef int announce(self, Block* block, Lane lane) except -1
    cdef int free(self, Block* block) except -1
    cdef int free_with_care(self, Block* block) except -1
    cdef list other_users(self, ThreadState thread, StreamState stream, Block* block)
    cdef int mark(self, Block* block, user) except -1
    cdef int record_stream(self, Block* block, stream) except -1
    cdef Block* allocate_raw(self, size_t size) except NULL
    cdef bint free_raw(self, uintptr_t address) except -1
    cpdef size_t free_bytes(self) except? 0


cdef inline bint is_abandoned(DevicePool pool) noexcept:
    """Whether frees do nothing: in a forked child, and once Python is shutting down."""
    return is_inherited(pool.streams) or not Py_IsInitialized()
