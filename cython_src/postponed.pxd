cdef int postpone(error) except -1
