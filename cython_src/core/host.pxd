cimport cython

from ..blocks.nodes cimport Block
from ..driver.streams cimport StreamState
from ..heap.heap cimport Lane
from .device cimport DeviceCore


@cython.final
cdef class HostCore(DeviceCore):
    cdef bint follows_gpu
    cdef object context_device
    cdef StreamState no_stream
    cdef list lanes_by_device  # one further on, so that "no device" has a place
    cdef dict lanes_by_node
    cdef set active_devices
    # The backing's steps for an array that grows.
    cdef public object fit_capacity
    cdef public object plan_remap
    cdef public object serve

    cdef list open_lanes(self, int device)
    cdef Lane open_lane(self, list lanes, int size_class)
    cdef inline int class_of(self, size_t size) noexcept
    cdef inline Lane lane_for(self, size_t size, bint thorough)
    cdef inline Lane lane_of_class(self, int size_class, bint thorough)
    cdef Block* allocate_staging(self, size_t size) except NULL
    cdef inline bint is_routine(self) noexcept
    cdef int free_after_stream(self, Block* block) except -1
    cdef bint is_active(self, int device) except -1
