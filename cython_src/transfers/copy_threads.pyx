"""Threads that copy between an array and its staging, a piece at a time.

Note [Helpers are optional]
The caller offers pieces, and copies them too. It waits only for a piece that a helper has
taken, so one that wakes late, or never, costs nothing. A helper reads the plan only while it
holds a piece, which keeps that transfer from ending. Helpers call neither Python nor CUDA.
"""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ..system.process cimport process_id, yield_processor

cdef extern from "compiler.h" nogil:
    int shared_load(int* place)
    int shared_add(int* place, int step)
    int shared_swap(int* place, int value)
    void shared_store(int* place, int value)

cdef extern from "streaming_copy.h" nogil:
    void streaming_copy(char* target, const char* source, size_t size)

cdef extern from "pythread.h":
    const unsigned long PYTHREAD_INVALID_THREAD_ID
    void PyThread_free_lock(PyThread_type_lock) nogil
    unsigned long PyThread_start_new_thread(void (*function)(void*) noexcept nogil, void*)

cdef enum:
    IDLE_ROUNDS = 1000  # before a helper sleeps in mid-transfer: about two chunks' time


cdef bint copy_piece(Shared* shared) noexcept nogil:
    if shared_load(&shared.offered) <= 0:
        return False
    if shared_add(&shared.offered, -1) < 0:
        shared_add(&shared.offered, 1)
        return False
    cdef size_t offset = <size_t>(shared_add(&shared.taken, 1) - 1) * PIECE
    cdef Plan plan = shared.plan
    cdef size_t size = min(plan.nbytes - offset, <size_t>PIECE)
    cdef char* staged = plan.staging + offset % (plan.chunk * plan.slots)
    if not plan.is_upload:
        streaming_copy(plan.host + offset, staged, size)
    elif plan.stays_cached:
        memcpy(staged, plan.host + offset, size)
    else:
        streaming_copy(staged, plan.host + offset, size)
    shared_add(&shared.copied[offset // plan.chunk % plan.slots], 1)
    return True


cdef void wake(Helper* helper) noexcept nogil:
    if shared_load(&helper.is_asleep) and shared_swap(&helper.is_asleep, False):
        PyThread_release_lock(helper.alarm)


cdef void leave(Shared* shared) noexcept nogil:
    if shared_add(&shared.owners, -1) == 0:
        for i in range(MOST_HELPERS):
            if shared.helpers[i].alarm != NULL:
                PyThread_free_lock(shared.helpers[i].alarm)
        free(shared)


cdef void help_until_the_end(void* argument) noexcept nogil:
    cdef Helper* helper = <Helper*>argument
    cdef Shared* shared = <Shared*>helper.shared
    cdef int idle_rounds
    while True:
        shared_store(&helper.is_asleep, True)
        if shared_load(&shared.is_ending):
            break
        PyThread_acquire_lock(helper.alarm, WAIT_LOCK)
        idle_rounds = 0
        while shared_load(&shared.is_copying) and idle_rounds < IDLE_ROUNDS:
            if copy_piece(shared):
                idle_rounds = 0
            else:
                idle_rounds += 1
                yield_processor()
    leave(shared)


@cython.final
cdef class CopyThreads:
    """Serves one transfer at a time. Its threads end with it."""

    def __cinit__(self):
        self.shared = <Shared*>calloc(1, sizeof(Shared))
        if self.shared == NULL:
            raise MemoryError
        self.shared.owners = 1
        self.process = process_id()

    def __dealloc__(self):
        if self.shared != NULL and self.process == process_id():  # a fork has no helpers
            shared_store(&self.shared.is_ending, True)
            for i in range(self.helpers):
                wake(&self.shared.helpers[i])
            leave(self.shared)

    def start(self, int helpers):
        """Have this many, as far as the system allows. New ones get this thread's CPUs."""
        cdef Helper* helper
        while self.helpers < min(helpers, <int>MOST_HELPERS) and not self.is_taken:
            helper = &self.shared.helpers[self.helpers]
            helper.shared = self.shared
            if helper.alarm == NULL:
                helper.alarm = PyThread_allocate_lock()
                if helper.alarm == NULL:
                    return
                PyThread_acquire_lock(helper.alarm, WAIT_LOCK)
            shared_add(&self.shared.owners, 1)
            if PyThread_start_new_thread(help_until_the_end, helper) == (
                PYTHREAD_INVALID_THREAD_ID
            ):
                shared_add(&self.shared.owners, -1)
                return
            self.helpers += 1

    cdef void begin(self, Plan plan, int helpers) noexcept:
        self.is_taken = True
        self.wanted = min(helpers, self.helpers)
        self.shared.plan = plan
        shared_store(&self.shared.taken, 0)
        for slot in range(MOST_SLOTS):
            self.clear(slot)
        shared_store(&self.shared.is_copying, True)

    cdef void end(self) noexcept:
        """Every piece that was offered must have been copied."""
        shared_store(&self.shared.is_copying, False)
        self.is_taken = False

    cdef void offer(self, int pieces) noexcept nogil:
        shared_add(&self.shared.offered, pieces)
        for i in range(self.wanted):
            wake(&self.shared.helpers[i])

    cdef bint copy_piece(self) noexcept nogil:
        return copy_piece(self.shared)

    cdef int copied(self, size_t slot) noexcept nogil:
        return shared_load(&self.shared.copied[slot])

    cdef void clear(self, size_t slot) noexcept nogil:
        shared_store(&self.shared.copied[slot], 0)
