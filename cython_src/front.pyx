"""The base of every public pool: finds the current device's pool, and serves raw pointers.

A subclass supplies `_connect()`, `_open(streams, device)` and `_parse_request(size)`.
"""

import operator

cimport cython

from .nodes cimport Block
from .pool cimport give_up
from .streams cimport is_inherited


@cython.final
@cython.no_gc
cdef class Loan:
    """A raw address that `deallocate` does not know, so that nobody can free it twice."""

    cdef DevicePool pool
    cdef Block* block
    cdef readonly size_t ptr

    def __dealloc__(self):
        if self.block != NULL:
            give_up(self.pool, self.block)


cdef class Front:
    def __cinit__(self):
        self.ready = []
        self._pools = {}

    cpdef DevicePool _current(self):
        cdef DevicePool pool
        cdef int device
        if self.streams is None:
            streams = self._connect()
            if self.streams is None:  # another thread may have connected meanwhile
                self.streams = streams
        device = self.streams.device()
        pool = self.ready[device] if device < len(self.ready) else None
        if pool is None:
            pool = self._open(self.streams, device)
            while len(self.ready) <= device:
                self.ready.append(None)
            self.ready[device] = pool
        return pool

    def _reopen(self):
        """Have `_open` called again at the next use of each device."""
        self.ready = []

    def _is_inherited(self):
        return self.streams is not None and is_inherited(self.streams)

    def _used_pools(self):
        """Return this process's pools by device. Makes no driver call."""
        cdef DevicePool pool
        return {
            pool.device: pool
            for pool in list(self._pools.values())
            if not is_inherited(pool.streams)
        }

    def _lend(self, nbytes):
        cdef size_t size = round_up(byte_count(self, nbytes))
        cdef Loan loan = Loan()
        if size:
            loan.pool = current_pool(self)
            loan.block = loan.pool.allocate(size)
            loan.ptr = loan.block.address
        return loan

    def allocate(self, nbytes):
        """allocate(nbytes) -> int

        Return the address of `nbytes` bytes, yours until `deallocate`. Size 0 gives 0.
        """
        cdef size_t size = round_up(byte_count(self, nbytes))
        return current_pool(self).allocate_raw(size, False).address if size else 0

    def deallocate(self, ptr):
        """Give back an address from `allocate`. Any other but 0 is a ValueError."""
        cdef DevicePool pool
        try:
            address = operator.index(ptr)
        except TypeError:
            raise TypeError(
                f"cannot deallocate {ptr!r}: expected an integer address from allocate()"
            ) from None
        if address == 0:
            return
        if address > 0 and address.bit_length() <= 64:
            for pool in self._pools.values():
                if pool.free_raw(address, False):
                    return
        raise ValueError(
            f"cannot deallocate {address:#x}: this pool's allocate() did not return "
            "that address, or it has been deallocated already"
        )
