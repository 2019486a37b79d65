cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from .streams cimport current_thread_id


@cython.final
@cython.no_gc
cdef class Phase:
    cdef size_t calls
    cdef size_t peak_bytes
    cdef size_t allocations


@cython.final
@cython.no_gc
cdef class Tally:
    cdef Tally parent
    cdef Phase phase
    cdef uint64_t thread
    cdef uint64_t opened  # by the clock of `Tallies`
    cdef uint64_t closed
    cdef bint is_open
    cdef bint wants_sites
    cdef size_t live_bytes
    cdef readonly size_t live_blocks
    cdef readonly size_t peak_bytes
    cdef readonly size_t allocations
    cdef size_t folded  # the allocations that an overlapping visit has given to the phase


@cython.final
@cython.no_gc
cdef class Tallies:
    cdef bint is_on  # whether any allocation could be of interest
    cdef readonly bint keeps_sites
    cdef readonly uint64_t clock  # counts the allocations that were of interest
    cdef dict innermost  # by thread
    cdef uint64_t recent_thread
    cdef Tally recent
    cdef dict phases

    cdef int set_innermost(self, uint64_t thread, Tally tally) except -1


cdef inline PyObject* current_tally(Tallies tallies) except NULL:
    cdef uint64_t thread = current_thread_id
    if tallies.recent_thread != thread:
        tallies.recent = tallies.innermost.get(thread)
        tallies.recent_thread = thread
    return <PyObject*>tallies.recent


cdef inline void charge_tally(PyObject* tally, size_t size) noexcept:
    while tally != <PyObject*>None:
        (<Tally>tally).allocations += 1
        (<Tally>tally).live_blocks += 1
        (<Tally>tally).live_bytes += size
        (<Tally>tally).peak_bytes = max((<Tally>tally).peak_bytes, (<Tally>tally).live_bytes)
        tally = <PyObject*>(<Tally>tally).parent


cdef inline void refund_tally(PyObject* tally, size_t size) noexcept:
    while tally != <PyObject*>None:
        (<Tally>tally).live_blocks -= 1
        (<Tally>tally).live_bytes -= size
        tally = <PyObject*>(<Tally>tally).parent


cdef inline bint was_open_for(Tally tally, PyObject* innermost, uint64_t born) noexcept:
    # Not by the chain of parents, which a scope leaves if it ends before an inner one.
    return (
        tally.opened < born <= tally.closed
        and innermost != <PyObject*>None
        and (<Tally>innermost).thread == tally.thread
    )
