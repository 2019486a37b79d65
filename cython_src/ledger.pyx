"""The scope and the site of each block in one heap, where somebody has asked for them."""

cimport cython
from cpython.object cimport PyObject
from cpython.pylifecycle cimport Py_IsInitialized
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.stdlib cimport free

from .addresses cimport table_free
from .collector cimport pause_collector, resume_collector
from .entries cimport Entry, entry_for, make_room, remove_entry
from .heap cimport Heap
from .sites cimport Site, charge_site, refund_site
from .tallies cimport Tally, charge_tally, current_tally, refund_tally, was_open_for


@cython.final
@cython.no_gc
cdef class Ledger:
    def __cinit__(self, Tallies tallies not None, report_raw):
        self.tallies = tallies
        self.sites = Sites()
        self.report_raw = report_raw

    def __dealloc__(self):
        cdef size_t i, lost = self.raw.count
        table_free(&self.raw)
        for i in range(self.entries.capacity):
            if self.entries.slots[i].block != NULL:
                Py_XDECREF(self.entries.slots[i].tally)
        free(self.entries.slots)
        # This comes after every finalizer that could have freed a pointer. And arrays keep
        # the ledger alive, so whatever the sites still hold is raw.
        if lost and self.report_raw is not None:
            try:
                self.report_raw(self.raw_bytes, lost, self.sites.holdings(False))
            except Exception:
                if Py_IsInitialized():  # otherwise its module may be gone
                    raise

    @property
    def raw_blocks(self):
        return self.raw.count

    cdef int note(self, Block* block) except -1:
        cdef PyObject* tally = current_tally(self.tallies)
        cdef PyObject* site = NULL
        if tally == <PyObject*>None and not self.tallies.keeps_sites:
            return 0
        if not make_room(&self.entries):
            raise MemoryError("no host memory is left for the pool's own books")
        if self.tallies.keeps_sites or (<Tally>tally).wants_sites:
            site = self.sites.find_caller()
            charge_site(self.sites, <Site>site, block.size)
        charge_tally(tally, block.size)
        Py_XINCREF(tally)
        self.tallies.clock += 1
        entry_for(&self.entries, block)[0] = Entry(block, site, tally, self.tallies.clock)
        self.entries.count += 1
        while self.sites.displaced:
            self.sites.displaced.pop()
        return 0

    cdef void forget(self, Block* block) noexcept:
        cdef Entry* entry = entry_for(&self.entries, block)
        cdef PyObject* tally = entry.tally
        if entry.block == NULL:
            return
        if entry.site != NULL:
            refund_site(self.sites, <Site>entry.site, block.size)
        refund_tally(tally, block.size)
        remove_entry(&self.entries, entry)
        Py_XDECREF(tally)

    def survivors(self, Heap heap not None, Tally tally not None):
        """Return the address, size, birth, file and line of a closed tally's live blocks."""
        cdef Block* block = heap.engine.in_use if self.entries.count else NULL
        cdef Entry* entry
        cdef Site site
        cdef list found = []
        cdef bint collecting = pause_collector()
        try:
            # Newest first, so the walk ends long before the blocks of earlier phases.
            while block != NULL and <size_t>len(found) < tally.live_blocks:
                entry = entry_for(&self.entries, block)
                if (
                    entry.block != NULL
                    and entry.site != NULL
                    and was_open_for(tally, entry.tally, entry.born)
                ):
                    site = <Site>entry.site
                    found.append((block.address, block.size, entry.born, site.file, site.line))
                block = block.next
        finally:
            resume_collector(collecting)
        return found
