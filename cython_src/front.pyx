"""The base of every public pool: finds the current device's pool, and serves raw pointers.

A subclass supplies `_connect()`, `_open(streams, device)` and `_parse_request(size)`.
"""

import operator

from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact


cdef Py_ssize_t byte_count(Front front, size) except -1:
    cdef int overflow
    cdef long long count
    if PyLong_CheckExact(size):
        count = PyLong_AsLongLongAndOverflow(size, &overflow)
        if count >= 0:  # an overflow gives -1
            return count
    return front._parse_request(size)


cdef class Front:
    def __cinit__(self):
        self.ready = []
        self._pools = {}

    cdef ThreadState thread(self):
        if self.streams is None:
            streams = self._connect()
            if self.streams is None:  # another thread may have connected meanwhile
                self.streams = streams
        return self.streams.thread()

    cdef DevicePool current_pool(self):
        cdef int device = self.streams.device()
        cdef DevicePool pool = self.ready[device] if device < len(self.ready) else None
        if pool is None:
            pool = self._open(self.streams, device)
            while len(self.ready) <= device:
                self.ready.append(None)
            self.ready[device] = pool
        return pool

    def _current(self):
        self.thread()
        return self.current_pool()

    def _reopen(self):
        """Have `_open` called again at the next use of each device."""
        self.ready = []

    def _is_inherited(self):
        return self.streams is not None and self.streams.inherited()

    def _used_pools(self):
        """Return this process's pools by device. Makes no driver call."""
        return {} if self._is_inherited() else self._pools.copy()

    def allocate(self, nbytes):
        """allocate(nbytes) -> int

        Return the address of `nbytes` bytes, yours until `deallocate`. Size 0 gives 0.
        """
        cdef size_t size = round_up(byte_count(self, nbytes))
        if size == 0:
            return 0
        cdef ThreadState thread = self.thread()
        return self.current_pool().allocate_raw(thread, size).address

    def deallocate(self, ptr):
        """deallocate(ptr)

        Give back an address from `allocate`. Any other but 0 is a ValueError.
        """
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
                if pool.free_raw(address):
                    return
        raise ValueError(
            f"cannot deallocate {address:#x}: this pool's allocate() did not return "
            "that address, or it has been deallocated already"
        )
