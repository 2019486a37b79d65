"""Host memory from Linux, by direct system calls with the GIL released."""

import os

from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
)

cimport cython


@cython.final
cdef class Mapping:
    """Zero-filled private pages, unmapped when this object dies."""

    cdef readonly uintptr_t ptr
    cdef readonly size_t size

    def __cinit__(self, size_t size):
        cdef void* address
        cdef int error
        with nogil:
            address = mmap(
                NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
            )
            error = errno
        if address == MAP_FAILED:
            raise OSError(error, f"mmap of {size} bytes failed: {os.strerror(error)}")
        self.ptr = <uintptr_t>address
        self.size = size

    def __dealloc__(self):
        cdef int failed, error
        if self.ptr == 0:
            return
        with nogil:
            failed = munmap(<void*>self.ptr, self.size)
            error = errno
        if failed:
            raise OSError(
                error, f"munmap of {self.size} bytes failed: {os.strerror(error)}"
            )
