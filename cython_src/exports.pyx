"""Keeps a live block from reuse and release for as long as another process may use it.

A reference to the array's memory would not stop `mem.free()`. So an export also counts
as one of the block's users, as a graph does: a dropped block is parked until it ends.
"""

cimport cython
from libc.stdint cimport uintptr_t

from .holds cimport Graph
from .nodes cimport Block
from .pool cimport DevicePool, is_abandoned


@cython.final
@cython.no_gc
cdef class BlockHold:
    cdef DevicePool pool
    cdef Graph user
    cdef uintptr_t address

    def __dealloc__(self):
        if self.pool is None or is_abandoned(self.pool):
            return
        users = self.pool.marks.get(self.address, [])
        if self.user in users:
            users.remove(self.user)
        self.pool.holds.end_graph(self.user)


def hold_block(DevicePool pool not None, uintptr_t address, size_t size):
    """Return an object that holds this block while it lives, or None if none is in use."""
    cdef BlockHold hold = BlockHold()
    cdef Block* block
    hold.user = Graph(object())
    hold.address = address
    # Newest first, and an array is mostly exported soon after it is made.
    block = pool.heap.engine.in_use
    while block != NULL and block.address != address:
        block = block.next
    if block == NULL or block.size != size:
        return None
    hold.pool = pool
    pool.holds.graphs[hold.user.capture_id] = hold.user
    pool.mark(block, hold.user)
    return hold
