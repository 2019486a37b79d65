cimport cython

from .front cimport Front
from .nodes cimport Block
from .pool cimport DevicePool


@cython.final
@cython.no_gc
cdef class HostBuffer:
    cdef DevicePool pool
    cdef Block* block
    cdef readonly size_t ptr
    cdef readonly Py_ssize_t size
    cdef object __weakref__


cdef class HostFront(Front):
    cdef DevicePool only


cdef HostBuffer new_buffer(HostFront front, size)
