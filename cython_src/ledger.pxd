cimport cython
from libc.stdint cimport uintptr_t

from .addresses cimport AddressTable, table_add, table_pop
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
    cdef AddressTable raw  # what `deallocate` may free, which NumPy's blocks are not
    cdef readonly size_t raw_bytes
    cdef object report_raw

    cdef int note(self, Block* block) except -1
    cdef void forget(self, Block* block) noexcept


cdef inline bint add_raw(Ledger ledger, Block* block) noexcept:
    if not table_add(&ledger.raw, block):
        return False
    ledger.raw_bytes += block.size
    return True


cdef inline Block* remove_raw(Ledger ledger, uintptr_t address) noexcept:
    cdef Block* block = table_pop(&ledger.raw, address)
    if block != NULL:
        ledger.raw_bytes -= block.size
    return block
