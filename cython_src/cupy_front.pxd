from .nodes cimport Block
from .pool cimport DevicePool


cdef class HandleFactory:
    cdef make(self, DevicePool pool, size_t size)


cdef int drop(DevicePool pool, Block* block, size_t handle_id) except -1
cdef upstream_attribute(DevicePool pool, Block* block, str name)
