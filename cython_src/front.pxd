from .nodes cimport ALIGNMENT
from .pool cimport DevicePool
from .streams cimport Streams, ThreadState


cdef class Front:
    cdef Streams streams
    cdef list ready
    cdef readonly dict _pools

    cdef ThreadState thread(self)
    cdef DevicePool current_pool(self)


cdef Py_ssize_t byte_count(Front front, size) except -1


cdef inline size_t round_up(size_t size) noexcept:
    return (size + ALIGNMENT - 1) & ~<size_t>(ALIGNMENT - 1)
