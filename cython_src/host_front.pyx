"""Host blocks as Python buffers."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from .front cimport Front, byte_count, current_pool, round_up
from .nodes cimport Block
from .pool cimport DevicePool, is_abandoned


@cython.final
@cython.no_gc
cdef class HostBuffer:
    """Writable bytes, which return to their pool when this and its views are gone."""

    cdef DevicePool pool
    cdef Block* block
    cdef readonly size_t ptr
    cdef readonly Py_ssize_t size

    def __init__(self):
        raise TypeError("only a pool creates a HostBuffer")

    def __dealloc__(self):
        if self.block != NULL and not is_abandoned(self.pool):
            self.pool.free(self.block)

    def __len__(self):
        return self.size

    def __getbuffer__(self, Py_buffer* view, int flags):
        # NumPy takes a null pointer to mean "allocate for me".
        cdef void* start = <void*>self.ptr if self.ptr else <void*>self
        PyBuffer_FillInfo(view, self, start, self.size, False, flags)


cdef class HostFront(Front):
    def malloc(self, size):
        """malloc(size) -> buffer

        Return a writable buffer of exactly `size` bytes, with its address in `.ptr`.
        """
        cdef HostBuffer buffer = HostBuffer.__new__(HostBuffer)
        buffer.size = byte_count(self, size)
        if buffer.size:
            buffer.pool = current_pool(self)
            buffer.block = buffer.pool.allocate(round_up(buffer.size))
            buffer.ptr = buffer.block.address
        return buffer
