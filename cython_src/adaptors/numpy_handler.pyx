"""NumPy's data-allocator interface (NEP 49) on a host pool.

NumPy may call these functions without the GIL, with an exception pending, and with a
wrong size at free. So each takes the GIL, sets the exception aside, and finds the block
by its address. A forked child cannot use a pinned pool, and gets the C library's memory.
"""

import threading

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport SIZE_MAX, uintptr_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memset, strcpy

from ..blocks.address_table cimport table_get
from ..blocks.nodes cimport GUARDED, SINGLE, UNTOUCHED, Block, round_up
from ..core.device cimport DeviceCore
from ..core.guards import MemoryBugError
from ..core.host cimport HostCore
from ..core.resizing cimport grow, is_lazy, resize_in_place, shrink_anyway
from ..driver.errors import is_out_of_memory
from ..driver.streams cimport is_inherited
from ..heap.heap cimport Heap
from ..support.deferred_errors cimport Pending, defer_error, reinstate, set_aside
from ..support.numpy_api cimport (
    PyDataMem_Handler, PyDataMem_SetHandler, PyDataMemAllocator, _import_array
)
from ..system.lazy_pages cimport zero_pages
from .pool_base cimport PoolBase

_import_array()

cdef enum:
    WORTH_A_SYSTEM_CALL = 262144  # less is zeroed sooner than a query tells what is in memory


cdef Block* allocate_despite(error, DeviceCore pool, size_t size) except NULL:
    """A finding is raised after NumPy's call. Only the main thread can be made to do that."""
    cdef Block* block
    try:
        block = pool.keep_raw(pool.allocate_with_care(size), True)
    finally:
        if threading.current_thread() is threading.main_thread():
            defer_error(error)
        else:
            pool.guards.findings.extend(error.findings)
    return block


cdef Block* try_allocate(DeviceCore pool, size_t size) noexcept:
    # NumPy turns NULL into a MemoryError of its own; no other exception can pass it.
    try:
        try:
            return pool.allocate_raw(max(size, <size_t>1), True)
        except MemoryBugError as error:
            return allocate_despite(error, pool, max(size, <size_t>1))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    except BaseException as error:
        defer_error(error)
    return NULL


cdef inline bint is_forked(void* pool) noexcept with gil:
    return is_inherited((<DeviceCore>pool).streams)


cdef Block* allocate(void* pool, size_t size) noexcept with gil:
    if size > SIZE_MAX // 2:
        return NULL
    cdef Pending pending = set_aside()
    cdef Block* block = try_allocate(<DeviceCore>pool, size)
    reinstate(pending)
    return block


cdef void try_free(DeviceCore pool, void* address) noexcept:
    if not pool.free_raw(<uintptr_t>address, True) and is_inherited(pool.streams):
        free(address)


cdef void handle_free(void* pool, void* address, size_t _size) noexcept with gil:
    cdef Pending pending = set_aside()
    try_free(<DeviceCore>pool, address)
    reinstate(pending)


cdef size_t size_at(void* pool, void* address) noexcept with gil:
    cdef Block* block = table_get(&(<DeviceCore>pool).numpy_blocks, <uintptr_t>address)
    return 0 if block == NULL else block.size


cdef void* handle_malloc(void* pool, size_t size) noexcept nogil:
    cdef Block* block
    if is_forked(pool):
        return malloc(size)
    block = allocate(pool, size)
    return NULL if block == NULL else <void*>block.address


cdef size_t zero_lazily(void* pool, Block* block) noexcept with gil:
    """Zero a block as far as it is whole, lazy pages. Return how far that is."""
    cdef Heap heap = (<DeviceCore>pool).heap
    cdef size_t length = block.size
    if block.tier == GUARDED or not is_lazy(heap, block):
        return 0
    # A write to the last page could fault in a huge one. With the GIL, slack stays nobody's.
    if block.tier == SINGLE:
        length += heap.page_mask
    length &= ~heap.page_mask
    zero_pages(block.address, length)
    return length


cdef void* handle_calloc(void* pool, size_t count, size_t size) noexcept nogil:
    cdef size_t done = 0
    cdef Block* block
    if is_forked(pool):
        return calloc(count, size)
    if size and count > SIZE_MAX // size:
        return NULL
    size *= count
    block = allocate(pool, size)
    if block == NULL:
        return NULL
    # New pageable memory is zero already, and writing to it would make it resident.
    if block.history == UNTOUCHED and not (<DeviceCore>pool).is_pinned:
        return <void*>block.address
    if size >= WORTH_A_SYSTEM_CALL:
        done = zero_lazily(pool, block)
    if done < size:
        memset(<char*>block.address + done, 0, size - done)
    return <void*>block.address


cdef Block* try_resize(HostCore pool, Block* block, size_t size) noexcept:
    """Return the block to which this one must be copied, if any."""
    cdef Block* other = NULL
    try:
        resize_in_place(pool, block, size)
        if size > block.size:
            other = grow(pool, block, size)
        if other == NULL and size != block.size:
            other = try_allocate(pool, size)
        if other == NULL and size < block.size:
            shrink_anyway(pool, block, size)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    except BaseException as error:
        defer_error(error)
    return other


cdef void* reallocate_guarded(void* pool, Block* block, size_t size) noexcept:
    """It always moves, so that a pointer into the old array shows as a write after a drop."""
    cdef size_t old_size = (<DeviceCore>pool).guards.size_of(block)
    cdef void* other = handle_malloc(pool, size)
    if other == NULL and size <= old_size:
        return <void*>block.address
    return move(pool, <void*>block.address, other, min(old_size, size))


cdef void* reallocate(void* pool, void* address, size_t size) noexcept with gil:
    cdef Block* block = table_get(&(<DeviceCore>pool).numpy_blocks, <uintptr_t>address)
    cdef size_t rounded = round_up(max(size, <size_t>1))
    cdef Block* other = NULL
    cdef Pending pending
    if block.tier == GUARDED:
        return reallocate_guarded(pool, block, size)
    pending = set_aside()
    if rounded != block.size:
        other = try_resize(<HostCore>pool, block, rounded)
    reinstate(pending)
    if other == NULL:
        # Whatever went wrong, the pages may have moved. And shrinking cannot fail.
        return <void*>block.address if block.size >= rounded else NULL
    return move(pool, address, <void*>other.address, min(block.size, size))


cdef void* move(void* pool, void* source, void* target, size_t size) noexcept nogil:
    if target != NULL:
        memcpy(target, source, size)
        handle_free(pool, source, size)
    return target


cdef void* handle_realloc(void* pool, void* address, size_t size) noexcept nogil:
    cdef size_t old_size = size_at(pool, address)
    if is_forked(pool):
        if not old_size:
            return realloc(address, size)
        return move(pool, address, malloc(size), min(old_size, size))
    if not old_size:
        return handle_malloc(pool, size)
    return NULL if size > SIZE_MAX // 2 else reallocate(pool, address, size)


cdef void destroy_handler(object capsule) noexcept:
    cdef PyDataMem_Handler* handler = <PyDataMem_Handler*>PyCapsule_GetPointer(
        capsule, "mem_handler"
    )
    Py_DECREF(<object>handler.allocator.ctx)
    free(handler)


def make_handler(PoolBase allocator not None):
    """Return a handler. Every array that it allocates keeps it, and so the pool, alive."""
    cdef HostCore pool = allocator._current()
    cdef PyDataMem_Handler* handler = <PyDataMem_Handler*>calloc(
        1, sizeof(PyDataMem_Handler)
    )
    if handler == NULL:
        raise MemoryError
    strcpy(handler.name, "cupy_pools")
    handler.version = 1
    handler.allocator = PyDataMemAllocator(
        <void*>pool, handle_malloc, handle_calloc, handle_realloc, handle_free
    )
    Py_INCREF(pool)
    return PyCapsule_New(handler, "mem_handler", destroy_handler)


cdef class numpy_handler:
    """Sets where NumPy's arrays come from, in this thread or task, for a `with` block.

    None is NumPy's own, which a pool's own arrays need: it cannot grow out of itself.
    """

    cdef object handler
    cdef object previous

    def __cinit__(self, handler):
        self.handler = handler

    def __enter__(self):
        self.previous = PyDataMem_SetHandler(
            NULL if self.handler is None else <PyObject*>self.handler
        )

    def __exit__(self, *_exception):
        PyDataMem_SetHandler(<PyObject*>self.previous)
