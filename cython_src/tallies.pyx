"""What each open scope of a pool has allocated, and the totals of those that have ended.

Nothing here calls out, so the GIL makes each method atomic.
"""

cimport cython

cdef enum:
    MOST_PHASES = 1000  # a program may put the step's number in the name


@cython.final
@cython.no_gc
cdef class Phase:
    """All the scopes of one name."""


@cython.final
@cython.no_gc
cdef class Tally:
    """One visit to a scope. Its blocks count towards its parents too."""


cdef void fold(Tally tally, Tally innermost) noexcept:
    """Add a visit to its phase, with each allocation once however the visits overlap."""
    cdef Tally other = tally.parent
    tally.phase.calls += 1
    tally.phase.peak_bytes = max(tally.phase.peak_bytes, tally.peak_bytes)
    while other is not None:
        if other.phase is tally.phase:
            return  # the outer visit counts them
        other = other.parent
    tally.phase.allocations += tally.allocations - tally.folded
    other = innermost
    while other is not tally:
        if other.phase is tally.phase:
            other.folded = other.allocations
        other = other.parent


@cython.final
@cython.no_gc
cdef class Tallies:
    """One for each pool, shared by its devices."""

    def __cinit__(self, bint keeps_sites):
        self.is_on = self.keeps_sites = keeps_sites
        self.innermost = {}
        self.phases = {}

    def open(self, str name not None, bint wants_sites):
        cdef Tally tally = Tally()
        key = name if name in self.phases or len(self.phases) < MOST_PHASES else None
        tally.phase = self.phases.setdefault(key, Phase())
        tally.thread = current_thread_id
        tally.parent = self.innermost.get(tally.thread)
        tally.wants_sites = wants_sites or tally.parent is not None and tally.parent.wants_sites
        tally.opened = self.clock
        tally.is_open = True
        self.set_innermost(tally.thread, tally)
        return tally

    def close(self, Tally tally not None):
        """Generators and tasks close their scopes in any order, and from any thread."""
        cdef Tally other
        if not tally.is_open:
            return
        fold(tally, self.innermost[tally.thread])
        other = self.innermost[tally.thread]
        if other is tally:
            self.set_innermost(tally.thread, tally.parent)
        else:
            while other.parent is not tally:
                other = other.parent
            other.parent = tally.parent
        tally.closed = self.clock
        tally.is_open = False

    cdef int set_innermost(self, uint64_t thread, Tally tally) except -1:
        if tally is None:
            del self.innermost[thread]
        else:
            self.innermost[thread] = tally
        self.recent_thread = 0
        self.is_on = self.keeps_sites or len(self.innermost) > 0
        return 0

    def totals(self):
        """Return each phase's name (None for the overflow), calls, peak and allocations."""
        cdef Phase phase
        cdef list found = []
        for name in list(self.phases):
            phase = self.phases[name]
            if phase.calls:
                found.append((name, phase.calls, phase.peak_bytes, phase.allocations))
        return found
