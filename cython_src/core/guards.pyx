"""Debug mode's books: the guards around each block, and the quarantine of dropped ones.

Note [Guarded blocks]
The heap lends a *padded* block, and the program gets a *guarded* one inside it, which is in
no segment's list. That one is counted, marked, parked and exported like any other. When the
heap would reuse it, it goes to the quarantine instead. By then only its own lane's stream
can still be using it, so work on that stream may poison it, check it and hand it back.
Such work is queued by the lane's next allocation, or runs behind a barrier.

A *range* is (start, length, byte, record). A scanner fills it with the byte if the record is
None. Otherwise it compares, and later passes the first address that differs to the record.
The ranges of one call run in no order, so none may read what another writes.
"""

import collections
import time

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint8_t, uint32_t, uintptr_t

from ..blocks.event_log cimport Event, log_event
from ..blocks.nodes cimport (
    ALIGNMENT,
    DROPPED,
    GUARDED,
    PIECE,
    UNTOUCHED,
    new_node,
    padded_of,
    recycle_node,
    round_up,
    stock_nodes,
    unlink,
)
from ..driver.streams cimport LEGACY, is_inherited
from ..heap.heap cimport SMALLEST_LARGE
from ..system.process cimport process_id
from ..usage.call_stacks cimport current_stack

cdef enum:
    NOT_A_NUMBER = 0xFF  # in half, single and double precision, bfloat16 and both float8 types
    # Neighbours get different bytes, or a copy of one element too many would change nothing.
    # As floats they are tiny, so that adding to one changes it.
    FIRST_GUARD_BYTE = 0x91
    GUARD_BYTES = 31
    MOST_BYTES = 268435456  # for each lane
    # 64 MiB and its guards. A larger block would push out most others, and soon leave too.
    # So it skips the poison, which triples the traffic to memory.
    LARGEST_POISONED = 67239936
    MOST_BLOCKS = 4096
    MOST_LANES = 16

cdef double PATIENCE_WITH_THREADS = 10.0  # seconds


class MemoryBugError(RuntimeError):
    """Debug mode has found a write outside every live block."""


@cython.final
cdef class Record:
    cdef Block* block
    cdef Lane lane  # None once the block has left the quarantine
    cdef uintptr_t start  # of the padded block
    cdef size_t length
    cdef uintptr_t address
    cdef size_t size  # as it was asked for
    cdef uint8_t byte
    cdef uint32_t made_at
    cdef object dropped_at  # a stack, or None
    cdef bint is_armed  # its guards are written, in stream order
    cdef bint is_quarantined
    cdef bint is_poisoned
    cdef bint is_leaving
    cdef list findings  # None once it has had one

    def report(self, uintptr_t changed):
        findings, self.findings = self.findings, None
        if findings is not None:
            offset = <Py_ssize_t>(changed - self.address)
            findings.append((offset, self.size, self.address, self.made_at, self.dropped_at))

    cdef list guard_ranges(self, Record checker):
        cdef uintptr_t end = self.address + self.size
        return [
            (self.start, self.address - self.start, self.byte, checker),
            (end, self.start + self.length - end, self.byte, checker),
        ]

    cdef list checks(self):
        if self.findings is None:
            return []
        if self.is_poisoned:
            return [(self.start, self.length, self.byte, self)]
        return self.guard_ranges(self) if self.is_armed else []


@cython.final
cdef class Queue:
    """The guarded blocks of one lane."""

    cdef object live  # a set, in the order in which to check them
    cdef list arrivals  # since the last check; any thread may add to these
    cdef list fresh  # those of `held` that still need poison
    cdef object held  # oldest first
    cdef size_t held_bytes
    cdef list leaving

    def __cinit__(self):
        self.live = collections.OrderedDict()
        self.arrivals = []
        self.fresh = []
        self.held = collections.deque()
        self.leaving = []

    cdef int add(self, Record record) except -1:
        record.is_quarantined = True
        self.live.pop(record, None)
        if record.length > LARGEST_POISONED or not record.is_armed:
            self.leaving.append(record)
            return 0
        self.fresh.append(record)
        self.held.append(record)
        self.held_bytes += record.length
        return self.shorten(MOST_BYTES, MOST_BLOCKS)

    cdef int shorten(self, size_t most_bytes, Py_ssize_t most_blocks) except -1:
        cdef Record record
        while self.held_bytes > most_bytes or len(self.held) > most_blocks:
            record = self.held.popleft()
            self.held_bytes -= record.length
            record.is_leaving = True
            self.leaving.append(record)
        return 0

    cdef list some_live_checks(self):
        """The newest block has mostly just been written. The others take turns."""
        cdef Record record
        cdef list ranges = []
        for record in self.live:
            self.live.move_to_end(record)
            ranges += record.checks()
            break
        while self.arrivals:
            record = self.arrivals.pop()
            if not record.is_quarantined:
                self.live[record] = None
                ranges += record.checks()
        return ranges


@cython.final
cdef class Guards:
    def __cinit__(self, Heap heap, ParkedBlocks parked, scanner, regions, explain):
        self.heap = heap
        self.parked = parked
        self.streams = heap.streams
        self.is_on_host = heap.page_mask != 0
        self.scanner = scanner
        self.regions = regions
        self.explain = explain
        self.findings = []
        self.records = {}
        self.queues = collections.OrderedDict()

    cdef bint can_guard(self, Lane lane) except -1:
        """Captured fills would run at each launch, and others could destroy a capture."""
        if self.is_on_host:
            return True
        if lane.home is not None or self.streams.open_captures(lane.stream.device):
            return False
        return self.scanner.may_launch(0 if lane.stream.kind == LEGACY else lane.stream.handle)

    cdef size_t padding(self, size_t size) noexcept:
        """The front guard keeps a block of a page or more on a page. The rest is behind it."""
        if self.is_on_host and round_up(size) > self.heap.page_mask:
            return self.heap.page_mask + 1 + ALIGNMENT
        return 2 * ALIGNMENT

    cdef bint can_tend_later(self, size_t size) noexcept:
        """That saves a launch, but the request cannot have a block that is about to leave."""
        return not self.is_on_host and self.regions is None and size <= LARGEST_POISONED

    cdef Block* guard(self, Block* padded, size_t size, bint tends) except NULL:
        """`tends` asks for `tend` too, if possible in the same launch: those are the cost."""
        cdef Record record
        cdef Queue queue
        cdef size_t steps = self.heap.engine.steps
        # A program may give new memory to any stream without a wait, however busy its own is.
        cdef bint is_new = padded.history == UNTOUCHED
        try:
            record = Record()
            if not stock_nodes(&self.heap.engine):
                raise MemoryError("no host memory is left for the pool's own books")
        except BaseException:
            self.heap.retire(padded)
            self.heap.put_back(padded)
            raise
        record.block = enclose(self.heap, padded, round_up(size))
        record.lane = <Lane>padded.lists.owner
        record.start, record.length = padded.address, padded.size
        record.address, record.size = record.block.address, size
        record.byte = FIRST_GUARD_BYTE + self.blocks_guarded % GUARD_BYTES
        record.findings = self.findings
        self.blocks_guarded += 1
        try:
            self.records[record.address] = record
            record.made_at = current_stack()
            if self.regions is not None:
                self.regions.show(record.address, size, record.start, record.length)
            fill = (record.address, size, <int>NOT_A_NUMBER, None)
            fills = [fill, *record.guard_ranges(None)]
            if tends and is_new:
                self.tend(record.lane, [])
            if is_new or not (tends and self.tend(record.lane, fills)):
                scan(self, fills, None if is_new else record.lane)
            record.is_armed = True
            queue = queue_of(self, record.lane)
            queue.arrivals.append(record)
        except BaseException:
            self.heap.retire(record.block)
            self.heap.put_back(record.block)
            raise
        self.heap.engine.steps = steps
        return record.block

    cdef Block* leave_unguarded(self, Block* block) except NULL:
        try:
            if self.regions is not None:
                self.regions.show_unguarded(block.address, block.size)
        except BaseException:
            self.heap.retire(block)
            self.heap.put_back(block)
            raise
        return block

    cdef size_t size_of(self, Block* block) noexcept:
        return (<Record>self.records[block.address]).size

    cdef int note_drop(self, Block* block) except -1:
        if block.tier == GUARDED:
            (<Record>self.records[block.address]).dropped_at = current_stack()
        return 0

    cdef int after_drop(self) except -1:
        """Only pageable memory is touched in a free: a copy may still read a pinned block."""
        cdef Queue queue
        if (self.streams.driver is None or self.regions is not None) and enter(self):
            try:
                collect(self)
                for queue in list(self.queues.values()) if self.is_on_host else ():
                    advance(self, queue, [], None)
            finally:
                self.owner = 0
        return 0

    cdef bint tend(self, Lane lane, list fills) except -1:
        """Queue the poison and the checks that are due on the current stream, the lane's.

        Return False, with the fills undone, if another call is at it.
        """
        cdef Queue queue
        if not enter(self):
            return False
        try:
            collect(self)
            queue = queue_of(self, lane)
            self.queues.move_to_end(lane)
            advance(self, queue, queue.some_live_checks() + fills, lane)
            while len(self.queues) > MOST_LANES:
                abandon(self, self.queues.popitem(False)[1])
        finally:
            self.owner = 0
        return True

    def inspect(self, bint empties):
        """Wait for the device. Then empty the quarantine, or else check every block.

        Return whether there was anything to do.
        """
        if is_inherited(self.streams) or empties and not self.heap.quarantined_bytes:
            return False
        deadline = time.monotonic() + PATIENCE_WITH_THREADS
        while not enter(self):
            if self.owner == <unsigned long>PyThread_get_thread_ident():
                return False  # a finalizer has called
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0002)
        try:
            self.streams.call_relaxed(inspect_behind_barrier, self, empties)
        finally:
            self.owner = 0
        return True

    cpdef int raise_findings(self) except -1:
        self.scanner.poll()
        if self.findings:
            findings = list(self.findings)
            del self.findings[:len(findings)]
            error = MemoryBugError(self.explain(findings))
            error.findings = findings
            raise error
        return 0


cdef Block* enclose(Heap heap, Block* padded, size_t size) noexcept:
    """Lend a guarded block in the place of a padded one."""
    cdef Block* block = new_node(&heap.engine)
    cdef Event* events = heap.log.events
    heap.log.events = NULL  # to a forecast, the padded block lives on
    heap.retire(padded)
    padded.state = PIECE
    padded.prev = block
    block.before = padded
    block.address = padded.address + padded.size - ALIGNMENT - size
    block.size = size
    block.lists = padded.lists
    block.tier = GUARDED
    heap.guard_bytes += padded.size - size
    heap.lend(block)
    heap.log.events = events
    block.history = DROPPED  # so that nobody takes it for zeros
    return block


cdef void hand_back(Heap heap, Block* block) noexcept:
    cdef Block* padded = padded_of(block)
    unlink(&heap.quarantined, block)
    recycle_node(&heap.engine, block)
    heap.quarantined_bytes -= padded.size
    padded.epoch = heap.streams.epoch  # no earlier barrier has covered its last check
    if padded.size >= SMALLEST_LARGE:
        log_event(&heap.log, Event(-<int64_t>padded.size, padded.address, padded.lists))
    heap.put_back(padded)


cdef bint enter(Guards guards) noexcept:
    """Between listing a check and queueing it, nobody else may poison or reuse its block."""
    if guards.owner and guards.owners_process == process_id():
        return False
    guards.owner, guards.owners_process = PyThread_get_thread_ident(), process_id()
    return True


cdef Queue queue_of(Guards guards, Lane lane):
    return guards.queues.get(lane) or guards.queues.setdefault(lane, Queue())


cdef int collect(Guards guards) except -1:
    """Put the blocks that are new to the quarantine into their queues, oldest first."""
    cdef Block* block = guards.heap.quarantined
    cdef Block* newer
    cdef Record record
    if block == NULL or not block.marked:
        return 0
    while block.next != NULL and block.next.marked:
        block = block.next
    while block != NULL:
        record = guards.records.get(block.address)
        if record is None:  # its allocation had no memory for the entry
            newer = block.prev
            hand_back(guards.heap, block)
            block = newer
            continue
        if guards.regions is not None:
            guards.regions.hide(record.address)
        queue_of(guards, record.lane).add(record)
        block.marked = False
        block = block.prev
    return 0


cdef int scan(Guards guards, list ranges, Lane lane) except -1:
    """`lane` is the current stream's, or None if no work is queued on these ranges.

    While that stream is idle, a program may give a block to any other stream without a wait.
    So then the ranges are waited for, or a fill could undo its writes. They still go on the
    stream: an idle one may owe a wait to the legacy stream, which may be using a dropped block.
    """
    cdef bint was_idle
    if guards.is_on_host or guards.regions is not None:
        guards.scanner.run(ranges, False)
        return 0
    mode = guards.streams.relax()
    try:
        was_idle = lane is not None and guards.streams.driver.stream_is_idle(lane.stream.handle)
        guards.scanner.run(ranges, lane is not None)
        if was_idle:
            guards.scanner.wait_briefly(lane.stream.handle)
    finally:
        guards.streams.restore(mode)
    return 0


cdef int advance(Guards guards, Queue queue, list ranges, Lane lane) except -1:
    """Check the blocks that come and go, and these ranges. Any step may be repeated."""
    cdef Record record
    for record in queue.leaving:
        ranges += record.checks()
    for record in queue.fresh:
        if not record.is_leaving:
            ranges += record.checks()
            ranges.append((record.address, record.size, record.byte, None))
    if ranges:
        scan(guards, ranges, lane)
    while queue.fresh:
        record = queue.fresh.pop()
        record.is_poisoned = True
    return release(guards, queue)


cdef int release(Guards guards, Queue queue) except -1:
    cdef Record record
    while queue.leaving:
        record = queue.leaving.pop()
        del guards.records[record.address]
        hand_back(guards.heap, record.block)
        _displaced, record.lane = record.lane, None
    return 0


cdef int abandon(Guards guards, Queue queue) except -1:
    """Its stream may be gone, so device memory goes back unchecked."""
    queue.shorten(0, 0)
    return advance(guards, queue, [], None) if guards.is_on_host else release(guards, queue)


cdef int wait_for_other_devices(Guards guards) except -1:
    """They may read a dropped block for as long as its own stream allocates nothing."""
    for device in guards.streams.driver.active_devices():
        if device != guards.parked.device:
            guards.streams.driver.barrier(device)
    return 0


def inspect_behind_barrier(Guards guards not None, bint empties):
    cdef Queue queue
    cdef Record record
    cdef list ranges = []
    if guards.parked.waiting_bytes and not empties:
        guards.parked.barrier()  # which brings those blocks into the quarantine
    collect(guards)
    queues = list(guards.queues.values())
    for record in () if empties else list(guards.records.values()):
        ranges += record.checks()
    if guards.streams.driver is not None:
        guards.parked.barrier()
    if not (empties or guards.is_on_host) and guards.heap.quarantined_bytes:
        wait_for_other_devices(guards)
    if ranges:
        scan(guards, ranges, None)
    for queue in queues:
        if empties:
            queue.shorten(0, 0)
        advance(guards, queue, [], None)
    guards.scanner.poll()
