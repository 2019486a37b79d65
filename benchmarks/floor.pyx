"""The least that a safe allocator for CuPy can cost. It keeps no books.

It asks CuPy for the current device and stream, builds the two objects that CuPy requires by
the pool's own shortcut, and looks at the current stream again when they die. Every request
gets the same address, so a program that runs on it computes nonsense.
"""

import cupy
from cupy_backends.cuda import stream as streams

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF
from cupy.cuda.memory cimport BaseMemory
from libc.stdint cimport intptr_t
from pointer_layout cimport PointerLayout, new_untracked

ctypedef int (*DeviceGetter)(int) except? -1
ctypedef intptr_t (*StreamGetter)(int) except? -1


cdef void* exported(module, str name) except NULL:
    if name not in module.__pyx_capi__:
        raise ImportError(f"CuPy {cupy.__version__} does not export {name}")
    capsule = module.__pyx_capi__[name]
    return PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef DeviceGetter current_device = <DeviceGetter>exported(cupy.cuda.device, "get_device_id")
cdef StreamGetter current_stream = <StreamGetter>exported(streams, "get_stream_ptr")
cdef object pointer_type = cupy.cuda.MemoryPointer


@cython.final
@cython.no_gc
cdef class Memory(BaseMemory):
    def __dealloc__(self):
        current_stream(self.device_id)


@cython.final
cdef class Floor:
    cdef object only_block

    def __cinit__(self, only_block):
        self.only_block = only_block

    def malloc(self, size_t size):
        cdef PointerLayout* sample = <PointerLayout*><void*>self.only_block
        cdef Memory memory = Memory.__new__(Memory)
        memory.ptr = sample.ptr
        memory.size = size
        memory.device_id = current_device(0)
        current_stream(memory.device_id)
        pointer = new_untracked(<void*>pointer_type)
        cdef PointerLayout* fields = <PointerLayout*><void*>pointer
        fields.vtable = sample.vtable
        fields.ptr = memory.ptr
        fields.device_id = memory.device_id
        Py_INCREF(memory)
        fields.mem = <PyObject*>memory
        return pointer
