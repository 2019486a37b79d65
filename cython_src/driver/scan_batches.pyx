"""The argument of debug mode's kernel, and the cells of host memory in which it answers.

Checks take the cells in turn. A cell gets the lowest address that differs, and the first
cell tells whether any has one. The kernel is in cupy_pools/_driver/scanner.py.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t, uintptr_t
from libc.string cimport memset

cdef enum:
    MOST_RANGES = 16
    PIECE_BYTES = 16384  # for each block of threads
    POLLS_PER_TURN = 16  # or one long run would come round to a cell that is still unread

RANGES = MOST_RANGES
PIECE = PIECE_BYTES


cdef struct Range:
    uint64_t start
    uint64_t length
    uint64_t byte
    uint64_t cell  # 0 means "fill"


cdef struct Batch:
    uint64_t cells
    Range ranges[MOST_RANGES]


@cython.final
cdef class Cells:
    cdef volatile uint64_t* cells
    cdef list checks  # for each cell, the range that had it last
    cdef Py_ssize_t last_taken

    def __cinit__(self, uintptr_t address, Py_ssize_t count):
        memset(<void*>address, 0xFF, count * sizeof(uint64_t))
        self.cells = <volatile uint64_t*>address
        self.checks = [None] * count

    def submit(self, ranges, launch):
        """For each batch, call `launch` with enough blocks and the address of the arguments."""
        cdef Batch batch
        cdef void* arguments = &batch
        cdef Py_ssize_t first
        for first in range(0, len(ranges), MOST_RANGES):
            launch(self.pack(&batch, ranges[first:first + MOST_RANGES]), <uintptr_t>&arguments)

    cdef uint64_t pack(self, Batch* batch, ranges) except 0:
        """Return a number of blocks that is no less than that of the pieces."""
        cdef Range* packed = batch.ranges
        cdef uint64_t total = 0
        cdef tuple one
        memset(batch, 0, sizeof(Batch))
        batch.cells = <uintptr_t>self.cells
        for one in ranges:
            packed.start, packed.length, packed.byte, reporter = one
            if reporter is not None:
                packed.cell = self.take(one)
            total += packed.length
            packed += 1
        return total // PIECE_BYTES + 1 + len(ranges)

    cdef Py_ssize_t take(self, tuple check) except -1:
        cdef Py_ssize_t cell = self.last_taken % (len(self.checks) - 1) + 1
        self.last_taken = cell
        if cell * POLLS_PER_TURN % len(self.checks) == 0:
            self.poll()
        self.checks[cell] = check
        return cell

    cpdef int poll(self) except -1:
        cdef Py_ssize_t cell
        cdef uint64_t address
        if self.cells[0] == UINT64_MAX:
            return 0
        self.cells[0] = UINT64_MAX
        for cell in range(1, len(self.checks)):
            address = self.cells[cell]
            if address != UINT64_MAX:
                self.cells[cell] = UINT64_MAX
                start, length, _, reporter = self.checks[cell]
                # Otherwise its stream has stood still for a whole turn.
                if start <= address < start + length:
                    reporter.report(address)
        return 0
