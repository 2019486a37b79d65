cimport cython
from cpython.pythread cimport PyThread_type_lock

cdef enum:
    PIECE = 262144
    MOST_SLOTS = 16
    MOST_HELPERS = 15

# Chunk n of the array passes through slot n % slots of the staging.
cdef struct Plan:
    char* host
    char* staging
    size_t nbytes
    size_t chunk  # a multiple of PIECE
    size_t slots
    bint is_upload
    bint stays_cached  # whether an upload's staging is written through the caches

cdef struct Helper:
    void* shared
    PyThread_type_lock alarm
    int is_asleep

cdef struct Shared:
    Plan plan
    int owners
    int is_ending
    int is_copying
    int offered  # pieces that may be copied, and that nobody has taken
    int taken
    int copied[MOST_SLOTS]  # of the chunk in each slot
    Helper helpers[MOST_HELPERS]


@cython.final
cdef class CopyThreads:
    cdef Shared* shared
    cdef int process
    cdef int wanted
    cdef readonly int helpers
    cdef readonly bint is_taken

    cdef void begin(self, Plan plan, int helpers) noexcept
    cdef void end(self) noexcept
    cdef void offer(self, int pieces) noexcept nogil
    cdef bint copy_piece(self) noexcept nogil
    cdef int copied(self, size_t slot) noexcept nogil
    cdef void clear(self, size_t slot) noexcept nogil
