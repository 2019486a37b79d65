"""The fast handles, which rely on CuPy's private layout.

Import this only after `_pools.cupy_handles` has checked the sizes of CuPy's types.
"""

from cupy.cuda.memory import MemoryPointer, UnownedMemory

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cupy.cuda.memory cimport BaseMemory

from ..blocks.nodes cimport Block, round_up
from ..core.device cimport DeviceCore
from .cupy_allocator cimport HandleFactory, drop, upstream_attribute
from .pointer_layout cimport PointerLayout, new_untracked

cdef extern from "Python.h":
    """
    #define new_unfilled(type) PyObject_New(PyObject, (PyTypeObject *)(type))
    """
    object new_unfilled(void* cls)

cdef object pointer_type = MemoryPointer
cdef object sample_pointer = MemoryPointer(UnownedMemory(0, 0, None, 0), 0)


@cython.final
@cython.no_gc
cdef class PooledMemory(BaseMemory):
    """A block of a `cupy_pools.MemoryPool`, which returns to the pool when this dies."""

    cdef PyObject* pool  # owned; Cython could not fill a typed field of an unfilled object
    cdef Block* block

    def __cinit__(self):
        raise TypeError("only a pool creates PooledMemory")

    def free(self):
        """Return the block to the pool now. Arrays that use it become invalid."""
        release(self)

    def __dealloc__(self):
        try:
            release(self)
        finally:
            Py_XDECREF(self.pool)

    @property
    def identity(self):
        return upstream_attribute(<DeviceCore>self.pool, self.block, "identity")

    @property
    def prefetch(self):
        return upstream_attribute(<DeviceCore>self.pool, self.block, "prefetch")

    @property
    def advise(self):
        return upstream_attribute(<DeviceCore>self.pool, self.block, "advise")

    def _record_stream(self, stream):
        if self.block != NULL:
            (<DeviceCore>self.pool).record_stream(self.block, stream)


cdef inline int release(PooledMemory memory) except -1:
    cdef Block* block = memory.block
    if block != NULL:
        memory.block = NULL
        memory.ptr = 0
        drop(<DeviceCore>memory.pool, block, <size_t><void*>memory)
    return 0


cdef inline point_to(BaseMemory memory):
    # Several times as fast as MemoryPointer(memory, 0). The collector need not track
    # the result, since it refers only to an object that has no part in collection.
    pointer = new_untracked(<void*>pointer_type)
    cdef PointerLayout* fields = <PointerLayout*><void*>pointer
    fields.vtable = (<PointerLayout*><void*>sample_pointer).vtable
    fields.ptr = memory.ptr
    fields.device_id = memory.device_id
    Py_INCREF(memory)
    fields.mem = <PyObject*>memory
    return pointer


@cython.final
cdef class FastHandles(HandleFactory):
    cdef make(self, DeviceCore pool, size_t size):
        # `__new__` would go through CuPy's base class, to clear what is then overwritten.
        cdef PooledMemory memory = <PooledMemory>new_unfilled(<void*>PooledMemory)
        Py_INCREF(pool)
        memory.pool = <PyObject*>pool
        memory.block = NULL
        memory.ptr = 0
        memory.size = round_up(size)
        memory.device_id = pool.device
        if size:
            memory.block = pool.allocate(size)
            memory.ptr = memory.block.address
        return point_to(memory)


def read_fields(pointer):
    """Return what the declared layouts find in a MemoryPointer that CuPy has made."""
    cdef PointerLayout* fields = <PointerLayout*><void*>pointer
    cdef BaseMemory memory = pointer.mem
    return (
        fields.ptr,
        fields.device_id,
        <size_t>fields.mem,
        memory.ptr,
        memory.size,
        memory.device_id,
    )
