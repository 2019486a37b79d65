"""CuPy's protocol for pinned memory."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport intptr_t

from ..core.host cimport HostCore
from .host_buffers cimport HostAllocator, HostBuffer, new_buffer
from .pointer_layout cimport new_untracked


# CuPy's private layout, which `_pools.cupy_handles` verifies.
cdef struct PointerLayout:
    PyObject head
    void* vtable
    PyObject* mem
    intptr_t ptr
    Py_ssize_t shape
    Py_ssize_t strides


def read_fields(pointer):
    """Return what the declared layout finds in a PinnedMemoryPointer of the right size."""
    cdef PointerLayout* fields = <PointerLayout*><void*>pointer
    return <size_t>fields.mem, fields.ptr


cdef class PinnedAllocator(HostAllocator):
    cdef object pointer_type
    cdef void* vtable  # NULL if the layout is not known

    def _point_with(self, pointer_type, bint layout_matches):
        sample = pointer_type(HostBuffer.__new__(HostBuffer), 0)
        self.pointer_type = pointer_type
        self.vtable = (<PointerLayout*><void*>sample).vtable if layout_matches else NULL

    def _malloc_staging(self, size_t size):
        cdef HostBuffer buffer = HostBuffer.__new__(HostBuffer)
        buffer.pool = self._current()
        buffer.block = (<HostCore>buffer.pool).allocate_staging(size)
        buffer.ptr, buffer.size = buffer.block.address, size
        return buffer

    def malloc(self, size):
        """malloc(size) -> cupy.cuda.PinnedMemoryPointer

        Allocate exactly `size` bytes. This is what `set_pinned_memory_allocator` takes.
        """
        cdef HostBuffer buffer = new_buffer(self, size)
        cdef PointerLayout* fields
        if self.vtable == NULL:
            return self.pointer_type(buffer, 0)
        # The collector need not track this, since the buffer has no part in collection.
        pointer = new_untracked(<void*>self.pointer_type)
        fields = <PointerLayout*><void*>pointer
        fields.vtable = self.vtable
        Py_INCREF(buffer)
        fields.mem = <PyObject*>buffer
        fields.ptr = buffer.ptr
        fields.shape = fields.strides = 0
        return pointer
