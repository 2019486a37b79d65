cdef class ReleaseGuard:
    cdef public bint has_streams
    cdef public bint is_crowded
    cdef public ReleaseGuard companion
