"""Moves an array over the link in chunks, while threads fill or empty the staging.

Only the calling thread calls the driver, so a thread's default stream and its context are
the program's. It holds no GIL meanwhile, or a busy Python thread would delay every chunk.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

from ..system.process cimport yield_processor
from .copy_threads cimport MOST_SLOTS, PIECE, CopyThreads, Plan

cdef enum:
    NOT_READY = 600
    DISABLE_TIMING = 2
    # Smaller chunks leave the link idle between them, and larger ones delay its start.
    LEAST_CHUNK = 2097152
    PATIENCE = 2000  # looks at a chunk, which take a few milliseconds

cdef struct Functions:
    int (*to_device)(uint64_t target, void* source, size_t, void* stream) noexcept nogil
    int (*to_host)(void* target, uint64_t source, size_t, void* stream) noexcept nogil
    int (*create_event)(void** event, unsigned flags) noexcept nogil
    int (*record_event)(void* event, void* stream) noexcept nogil
    int (*query_event)(void* event) noexcept nogil
    int (*await_event)(void* event) noexcept nogil
    int (*destroy_event)(void* event) noexcept nogil

# A chunk is offered to the threads, copied by them, sent on the stream, and arrives. A download
# begins with the sending. Each counter is the number of chunks that have passed that step.
cdef struct Progress:
    Functions driver
    Plan plan
    uint64_t device
    void* stream
    void* events[MOST_SLOTS]
    size_t chunks
    size_t offered
    size_t copied
    size_t sent
    size_t arrived
    int status


cdef inline size_t length_of(Progress* p, size_t chunk) noexcept nogil:
    return min(p.plan.chunk, p.plan.nbytes - chunk * p.plan.chunk)


cdef inline int pieces_of(Progress* p, size_t chunk) noexcept nogil:
    return <int>((length_of(p, chunk) + PIECE - 1) // PIECE)


cdef void offer_up_to(Progress* p, CopyThreads threads, size_t chunks) noexcept nogil:
    cdef int pieces = 0
    while p.offered < min(chunks, p.chunks) and not p.status:
        pieces += pieces_of(p, p.offered)
        p.offered += 1
    if pieces:
        threads.offer(pieces)


cdef void note_copied(Progress* p, CopyThreads threads) noexcept nogil:
    while p.copied < p.offered and (
        threads.copied(p.copied % p.plan.slots) == pieces_of(p, p.copied)
    ):
        threads.clear(p.copied % p.plan.slots)
        p.copied += 1


cdef void send_up_to(Progress* p, size_t chunks) noexcept nogil:
    cdef size_t slot
    cdef char* staged
    cdef uint64_t device
    while p.sent < min(chunks, p.chunks) and not p.status:
        slot = p.sent % p.plan.slots
        staged = p.plan.staging + slot * p.plan.chunk
        device = p.device + p.sent * p.plan.chunk
        if p.plan.is_upload:
            p.status = p.driver.to_device(device, staged, length_of(p, p.sent), p.stream)
        else:
            p.status = p.driver.to_host(staged, device, length_of(p, p.sent), p.stream)
        if not p.status and p.events[slot] == NULL:
            p.status = p.driver.create_event(&p.events[slot], DISABLE_TIMING)
        if not p.status:
            p.status = p.driver.record_event(p.events[slot], p.stream)
        p.sent += 1


cdef void note_arrived(Progress* p) noexcept nogil:
    cdef int status
    while p.arrived < p.sent and not p.status:
        status = p.driver.query_event(p.events[p.arrived % p.plan.slots])
        if status:
            p.status = 0 if status == NOT_READY else status
            return
        p.arrived += 1


cdef void await_chunk(Progress* p) noexcept nogil:
    if not p.status:
        p.status = p.driver.await_event(p.events[p.arrived % p.plan.slots])
        p.arrived += 1


cdef bint help_copying(Progress* p, CopyThreads threads) noexcept nogil:
    """Return False if the threads have nothing left to do."""
    if p.copied == p.offered:
        return False
    if not threads.copy_piece():
        yield_processor()
    note_copied(p, threads)
    return True


cdef void upload(Progress* p, CopyThreads threads, bint may_wait) noexcept nogil:
    cdef int patience = 0
    while p.sent < p.chunks and not p.status:
        if p.offered < p.chunks:
            note_arrived(p)
        offer_up_to(p, threads, p.arrived + p.plan.slots)
        if help_copying(p, threads):
            send_up_to(p, p.copied)
            patience = PATIENCE
        elif may_wait:
            await_chunk(p)
        elif p.arrived and patience:  # it has begun, but another thread may queue work too
            patience -= 1
            yield_processor()
        else:
            return


cdef void download(Progress* p, CopyThreads threads) noexcept nogil:
    while p.copied < p.chunks and not p.status:
        # One at a time, so that the threads can start on the first.
        send_up_to(p, min(p.sent + 1, p.copied + p.plan.slots))
        note_arrived(p)
        offer_up_to(p, threads, p.arrived)
        if not help_copying(p, threads) and p.sent == min(p.chunks, p.copied + p.plan.slots):
            await_chunk(p)


cdef void wind_up(Progress* p, CopyThreads threads) noexcept nogil:
    while help_copying(p, threads):  # after a failure, they still hold the addresses
        pass
    for slot in range(MOST_SLOTS):
        if p.events[slot] != NULL:
            p.driver.destroy_event(p.events[slot])


cdef Plan make_plan(uintptr_t host, size_t nbytes, uintptr_t staging, size_t room) except *:
    cdef size_t chunk = (room + MOST_SLOTS * PIECE - 1) // (MOST_SLOTS * PIECE) * PIECE
    if room < 2 * PIECE:
        raise ValueError(f"{room} bytes of staging are too few")
    chunk = max(chunk, min(<size_t>LEAST_CHUNK, room // (2 * PIECE) * PIECE))
    cdef size_t slots = (room + chunk - 1) // chunk if nbytes <= room else room // chunk
    return Plan(<char*>host, <char*>staging, nbytes, chunk, slots, False, False)


@cython.final
cdef class Link:
    """Takes the addresses of the driver's functions, in the order of `Copies.functions`."""

    cdef Functions driver

    def __cinit__(self, functions):
        cdef size_t i, count = sizeof(Functions) // sizeof(void*)
        if <size_t>len(functions) != count:
            raise ValueError(f"expected {count} functions")
        for i in range(count):
            (<uintptr_t*>&self.driver)[i] = functions[i]

    def move(
        self,
        CopyThreads threads not None,
        int helpers,
        bint is_upload,
        uintptr_t host,
        uint64_t device,
        size_t nbytes,
        uintptr_t staging,
        size_t room,
        uintptr_t stream,
        bint may_wait,
        bint stays_cached=False,
    ):
        """Return the driver's status, and the bytes that are done.

        A download is over by then, and an upload has left the array. Unless it may wait, an
        upload stops short if the staging is full and the stream is busy with other work.
        """
        cdef Progress p
        memset(&p, 0, sizeof(p))
        p.driver, p.device, p.stream = self.driver, device, <void*>stream
        p.plan = make_plan(host, nbytes, staging, room)
        p.plan.is_upload, p.plan.stays_cached = is_upload, stays_cached
        p.chunks = (nbytes + p.plan.chunk - 1) // p.plan.chunk
        if threads.is_taken:
            threads = CopyThreads()  # the callers then copy side by side, each alone
        threads.begin(p.plan, helpers)
        with nogil:
            if is_upload:
                upload(&p, threads, may_wait)
            else:
                download(&p, threads)
            wind_up(&p, threads)
        threads.end()
        return p.status, min(p.sent * p.plan.chunk, nbytes)
