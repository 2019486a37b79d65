# The parts of NumPy's C interface that are used. A module calls `_import_array` first.

from cpython.object cimport PyObject
from libc.stdint cimport uint8_t

cdef extern from *:
    """
    #define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
    #define NPY_TARGET_VERSION NPY_1_22_API_VERSION
    #include <numpy/arrayobject.h>

    #define bytes_of_array(object) \\
        (PyArray_Check(object) ? (size_t)PyArray_NBYTES((PyArrayObject *)(object)) : 0)
    """
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(PyObject* handler)
    size_t bytes_of_array(object)  # 0 for what is no array
    int _import_array() except -1
