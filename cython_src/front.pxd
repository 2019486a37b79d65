from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact

from .borrowed cimport list_item, list_length
from .nodes cimport ALIGNMENT
from .pool cimport DevicePool
from .streams cimport Streams, current_device


cdef class Front:
    cdef Streams streams
    cdef list ready
    cdef readonly dict _pools

    cpdef DevicePool _current(self)


cdef inline DevicePool current_pool(Front front):
    cdef int device
    cdef void* pool
    cdef void* streams = <void*>front.streams
    if list_length(<void*>front.ready):
        device = current_device(<Streams>streams)
        if device < list_length(<void*>front.ready):
            pool = list_item(<void*>front.ready, device)
            if pool != <void*>None:
                return <DevicePool>pool
    return front._current()


cdef inline Py_ssize_t byte_count(Front front, size) except -1:
    cdef int overflow
    cdef long long count
    if PyLong_CheckExact(size):
        count = PyLong_AsLongLongAndOverflow(size, &overflow)
        if count >= 0:  # an overflow gives -1
            return count
    return front._parse_request(size)


cdef inline size_t round_up(size_t size) noexcept:
    return (size + ALIGNMENT - 1) & ~<size_t>(ALIGNMENT - 1)
