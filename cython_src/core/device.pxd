from cpython.pylifecycle cimport Py_IsInitialized
from libc.stdint cimport uintptr_t

from ..blocks.address_table cimport AddressTable
from ..blocks.nodes cimport Block
from ..driver.streams cimport StreamState, Streams, ThreadState, is_inherited
from ..heap.heap cimport Heap, Lane
from ..heap.parked_blocks cimport ParkedBlocks
from ..support.python_api cimport dict_length, list_length
from ..usage.block_origins cimport BlockOrigins
from .guards cimport Guards
from .release_guard cimport ReleaseGuard


cdef class DeviceCore:
    cdef readonly int device
    cdef readonly Heap heap
    cdef readonly ParkedBlocks parked
    cdef public object backing  # kept for those who hold only the core, and never called
    cdef object miss
    cdef object review
    cdef ReleaseGuard guard
    cdef readonly Streams streams
    cdef readonly BlockOrigins origins
    cdef bint protect_graphs
    cdef bint is_pinned
    cdef StreamState first_stream
    cdef size_t earlier_sightings
    cdef size_t review_at  # the count of allocations at which to call `review`
    cdef size_t careful_from  # the same, or 0 while large requests skip the cache
    cdef readonly bint skips_cache
    cdef dict modules
    cdef list notices
    cdef Py_ssize_t changes_seen  # of those two; 0 unless the backing watches the process
    cdef list observers
    cdef dict marks
    cdef dict owners  # how many an exported block has, by address
    cdef AddressTable numpy_blocks  # other raw pointers are in `origins`
    cdef size_t recent_peak  # of live bytes, since `take_recent_peak`
    cdef size_t older_peak
    cdef size_t earlier_peak  # before `reset_peak`, which must not change the policy
    cdef readonly size_t allocations
    cdef size_t cache_misses
    cdef size_t search_steps
    cdef size_t free_blocks_seen
    cdef public Guards guards  # None outside debug mode, in which an observer must be present

    cdef Block* allocate(self, size_t size) except NULL
    cdef Block* allocate_slowly(self, size_t size) except NULL
    cdef Block* allocate_with_care(self, size_t size) except NULL
    cdef Block* allocate_from(self, Lane lane, size_t size, list graphs) except NULL
    cdef int stream_device(self) except -1
    cdef int meet(self, StreamState stream) except -1
    cdef Lane choose_lane(self, ThreadState thread, StreamState stream)
    cdef Block* allocate_for_sharing(self, Lane lane, size_t size) except NULL
    cdef list graphs_begun_by(self, ThreadState thread)
    cdef Block* obtain(self, Lane lane, size_t size, size_t padding) except NULL
    cdef Block* obtain_guarded(self, Lane lane, size_t size) except NULL
    cdef Block* note(self, Block* block) except NULL
    cdef int announce(self, Block* block, Lane lane) except -1
    cdef int free(self, Block* block) except -1
    cdef int free_with_care(self, Block* block, bint is_exported, StreamState stream) except -1
    cdef int put_away(self, Block* block, list users, StreamState stream) except -1
    cdef bint is_unasked(self, StreamState stream) except -1
    cdef int disown(self, Block* block) except -1
    cdef size_t number_of(self, StreamState stream) noexcept
    cdef list other_users(self, ThreadState thread, StreamState stream, Block* block)
    cdef int mark(self, Block* block, user) except -1
    cdef int record_stream(self, Block* block, stream) except -1
    cdef int record_state(self, Block* block, StreamState state) except -1
    cdef Block* allocate_raw(self, size_t size, bint for_numpy) except NULL
    cdef Block* keep_raw(self, Block* block, bint for_numpy) except NULL
    cdef Block* pop_raw(self, uintptr_t address, bint from_numpy) noexcept
    cdef bint free_raw(self, uintptr_t address, bint from_numpy) except -1
    cpdef size_t free_bytes(self) except? 0
    cpdef size_t reusable_bytes(self) except? 0


cdef inline bint is_abandoned(DeviceCore pool) noexcept:
    """Whether frees do nothing: in a forked child, and once Python is shutting down."""
    cdef void* streams = <void*>pool.streams
    return is_inherited(<Streams>streams) or not Py_IsInitialized()


cdef inline bint is_watched(DeviceCore pool) noexcept:
    """Whether this call is of interest to an observer, or to the review of idle memory."""
    return list_length(<void*>pool.observers) or pool.allocations >= pool.careful_from


cdef inline Py_ssize_t process_changes(DeviceCore pool) noexcept:
    return dict_length(<void*>pool.modules) + list_length(<void*>pool.notices)


cdef inline bint process_has_changed(DeviceCore pool) noexcept:
    return pool.changes_seen != 0 and pool.changes_seen != process_changes(pool)


cdef inline size_t peak_live_bytes(DeviceCore pool) noexcept:
    return max(pool.older_peak, pool.recent_peak)


cdef inline Block* noted(DeviceCore pool, Block* block) except NULL:
    """Note a new block's origin, if a scope is open or sites are kept."""
    return pool.note(block) if pool.origins.counters.is_on else block


cdef inline void forget(DeviceCore pool, Block* block) noexcept:
    if pool.origins.entries.count:
        pool.origins.forget(block)


cdef inline int give_up(DeviceCore pool, Block* block) except -1:
    """Free a block, or only forget its origin if the pool is abandoned."""
    if is_abandoned(pool):
        forget(pool, block)
        return 0
    return pool.free(block)


cdef inline void count_allocation(DeviceCore pool, size_t steps) noexcept:
    pool.allocations += 1
    pool.search_steps += steps
    pool.free_blocks_seen += pool.heap.engine.free_blocks
    pool.recent_peak = max(pool.recent_peak, pool.heap.live_bytes)
