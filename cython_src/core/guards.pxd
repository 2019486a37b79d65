cimport cython

from ..blocks.nodes cimport Block
from ..driver.streams cimport Streams
from ..heap.heap cimport Heap, Lane
from ..heap.parked_blocks cimport ParkedBlocks


@cython.final
cdef class Guards:
    cdef Heap heap
    cdef ParkedBlocks parked
    cdef Streams streams
    cdef bint is_on_host
    cdef object scanner
    cdef object regions  # what the sanitizer is told of blocks, or None
    cdef object explain
    cdef readonly list findings  # that have not been raised
    cdef dict records  # by address, from the allocation to the end of the quarantine
    cdef object queues  # by lane, the one that allocated last at the end
    cdef size_t blocks_guarded
    cdef unsigned long owner  # the thread that is moving blocks through the queues, or 0
    cdef int owners_process
    cdef object __weakref__

    cdef bint can_guard(self, Lane lane) except -1
    cdef size_t padding(self, size_t size) noexcept
    cdef bint can_tend_later(self, size_t size) noexcept
    cdef Block* guard(self, Block* padded, size_t size, bint tends) except NULL
    cdef Block* leave_unguarded(self, Block* block) except NULL
    cdef size_t size_of(self, Block* block) noexcept
    cdef int note_drop(self, Block* block) except -1
    cdef int after_drop(self) except -1
    cdef bint tend(self, Lane lane, list fills) except -1
    cpdef int raise_findings(self) except -1
