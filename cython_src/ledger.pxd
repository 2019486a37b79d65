cimport cython

from .entries cimport Entries
from .nodes cimport Block
from .sites cimport Sites
from .tallies cimport Tallies


@cython.final
@cython.no_gc
cdef class Ledger:
    cdef Entries entries
    cdef readonly Tallies tallies
    cdef readonly Sites sites
    cdef readonly Py_ssize_t raw_bytes
    cdef readonly Py_ssize_t raw_blocks
    cdef object report_raw

    cdef int note(self, Block* block) except -1
    cdef void forget(self, Block* block) noexcept


cdef inline void count_raw(Ledger ledger, Block* block, int change) noexcept:
    ledger.raw_blocks += change
    ledger.raw_bytes += change * <Py_ssize_t>block.size
