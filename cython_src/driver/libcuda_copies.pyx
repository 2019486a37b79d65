"""The driver's calls for staged transfers."""

from libc.stdint cimport intptr_t, uint64_t, uintptr_t

cimport cython

from .libcuda cimport bind, open_driver

cdef enum:
    MEMORY_TYPE = 2
    IS_MANAGED = 8
    DEVICE = 2


@cython.final
cdef class CudaCopies:
    """Implements `Copies`."""

    cdef readonly list functions
    cdef int (*attributes)(unsigned, int*, void**, uint64_t) noexcept nogil
    cdef int (*is_capturing)(void*, int*) noexcept nogil

    def __cinit__(self):
        cdef void* library = open_driver()
        cdef void* function = NULL
        bind(library, "cuPointerGetAttributes", &self.attributes)
        bind(library, "cuStreamIsCapturing", &self.is_capturing)
        self.functions = []
        for name in (
            b"cuMemcpyHtoDAsync_v2",
            b"cuMemcpyDtoHAsync_v2",
            b"cuEventCreate",
            b"cuEventRecord",
            b"cuEventQuery",
            b"cuEventSynchronize",
            b"cuEventDestroy_v2",
        ):
            bind(library, name, &function)
            self.functions.append(<uintptr_t>function)

    cdef int plain_type(self, uint64_t address) noexcept:
        """Return 0 for memory that the driver does not know, and -1 for managed memory."""
        cdef int[2] names = [MEMORY_TYPE, IS_MANAGED]
        cdef unsigned kind = 0, is_managed = 0
        cdef void* values[2]
        cdef int status
        values[0], values[1] = &kind, &is_managed
        with nogil:
            status = self.attributes(2, names, values, address)
        return -1 if status or is_managed else <int>kind

    def is_pageable(self, uint64_t address):
        return self.plain_type(address) == 0

    def is_on_device(self, uint64_t address):
        return self.plain_type(address) == DEVICE

    def may_copy(self, intptr_t stream):
        cdef int capture = 0
        return self.is_capturing(<void*>stream, &capture) == 0 and capture == 0
