"""NumPy's data-allocator interface (NEP 49) for the results of downloads.

Only the array that `empty_at` makes gets lent pages. It keeps the handler, so its `resize` and
its end come here too, perhaps without the GIL or with an exception pending. Once resized, it
has the C library's memory.
"""

import numpy

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.pylifecycle cimport Py_IsInitialized
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, strcpy

from ..support.deferred_errors cimport Pending, defer_error, reinstate, set_aside
from ..support.numpy_api cimport (
    PyDataMem_DefaultHandler,
    PyDataMem_GetHandler,
    PyDataMem_Handler,
    PyDataMem_SetHandler,
    PyDataMemAllocator,
    _import_array,
)

_import_array()

cdef struct Loan:
    PyDataMem_Handler handler  # first, since NumPy gets this address
    PyObject* give_back  # NULL once it has been called
    void* address
    size_t size
    bint is_lent


cdef void call(object give_back) noexcept:
    try:
        give_back()
    except Exception:
        raise
    except BaseException as error:
        defer_error(error)


cdef void end_loan(Loan* loan) noexcept with gil:
    cdef PyObject* give_back = loan.give_back
    cdef Pending pending = set_aside()
    loan.give_back = loan.address = NULL
    if give_back != NULL:
        if Py_IsInitialized():  # at shutdown, the modules that it needs may be gone
            call(<object>give_back)
        Py_DECREF(<object>give_back)
    reinstate(pending)


cdef void* handle_malloc(void* context, size_t size) noexcept nogil:
    cdef Loan* loan = <Loan*>context
    if loan.is_lent or size != loan.size:  # a finalizer's array may come first
        return malloc(size)
    loan.is_lent = True
    return loan.address


cdef void* handle_calloc(void* _context, size_t count, size_t size) noexcept nogil:
    return calloc(count, size)


cdef void* handle_realloc(void* context, void* address, size_t size) noexcept nogil:
    cdef Loan* loan = <Loan*>context
    if address == NULL or address != loan.address:
        return realloc(address, size)
    cdef void* other = malloc(max(size, <size_t>1))
    if other != NULL:
        memcpy(other, address, min(size, loan.size))
        end_loan(loan)
    return other


cdef void handle_free(void* context, void* address, size_t _size) noexcept nogil:
    if address == (<Loan*>context).address:
        end_loan(<Loan*>context)
    else:
        free(address)


cdef void destroy_handler(object capsule) noexcept:
    cdef Loan* loan = <Loan*>PyCapsule_GetPointer(capsule, "mem_handler")
    end_loan(loan)
    free(loan)


def has_own_allocator():
    """Return whether NumPy allocates as it does by default, in this thread or task."""
    return PyDataMem_GetHandler() is <object>PyDataMem_DefaultHandler


def empty_at(uintptr_t address, size_t size, give_back not None, shape, dtype, order):
    """Return an array of `size` bytes that owns this memory, until it calls `give_back()`."""
    cdef Loan* loan = <Loan*>calloc(1, sizeof(Loan))
    if loan == NULL:
        raise MemoryError
    strcpy(loan.handler.name, "cupy_pools_result")
    loan.handler.version = 1
    loan.handler.allocator = PyDataMemAllocator(
        loan, handle_malloc, handle_calloc, handle_realloc, handle_free
    )
    loan.address, loan.size = <void*>address, size
    handler = PyCapsule_New(loan, "mem_handler", destroy_handler)
    Py_INCREF(give_back)
    loan.give_back = <PyObject*>give_back
    previous = PyDataMem_SetHandler(<PyObject*>handler)
    try:
        return numpy.empty(shape, dtype, order)
    finally:
        PyDataMem_SetHandler(<PyObject*>previous)
