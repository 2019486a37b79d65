"""A pool on one device: the lane that serves a request, and where a dropped block goes."""

import sys

from libc.stdint cimport SIZE_MAX

from ..blocks.address_table cimport table_add, table_free, table_pop
from ..blocks.nodes cimport round_up
from ..driver.errors import is_out_of_memory
from ..driver.streams cimport (
    EXTERNAL,
    LEGACY,
    PER_THREAD,
    current_thread_id,
    driver_says_capturing,
    is_capturing,
    may_ask,
)
from ..heap.heap cimport SMALLEST_LARGE
from ..heap.parked_blocks cimport Graph
from ..heap.request cimport Request
from ..heap.segments cimport overflow_bytes
from ..heap.temporaries cimport Temporaries, is_sharing
from ..support.python_api cimport list_item, list_length
from ..usage.block_origins cimport add_raw, remove_raw

cdef extern from "compiler.h":
    void prefetch(const void*) nogil


cdef inline void prefetch_neighbours(Block* block) noexcept:
    # With many blocks these are cache misses, which now overlap the look at the stream.
    prefetch(block.prev)
    prefetch(block.next)
    prefetch(block.before)
    prefetch(block.after)


cdef void* ask_for_stream(DeviceCore pool) except NULL:
    stream = pool.streams.driver.current_stream(pool.device)
    return <void*>stream  # borrowed: it lives while it is current


cdef inline void* routine_lane(DeviceCore pool, bint is_allocation) except? NULL:
    """Return the last call's lane if it is still current and nothing needs care.

    This is the whole hot path. It only ever skips work: NULL is always a right answer.
    """
    cdef void* lane
    cdef void* stream
    cdef void* wrapper
    cdef void* streams = <void*>pool.streams
    if is_watched(pool) or process_has_changed(pool):
        return NULL
    if pool.streams.recent_thread.id != current_thread_id:
        pool.streams.thread()
    if pool.streams.recent_thread.stream_table is not None:
        wrapper = list_item(<void*>pool.streams.recent_thread.stream_table, pool.device)
    elif pool.streams.recent_thread.has_allocated:
        wrapper = ask_for_stream(pool)
    else:
        return NULL
    if pool.heap.recent_lane is None:
        return NULL
    if list_length(<void*>pool.streams.capturing) and pool.protect_graphs:
        return NULL
    stream = <void*>pool.heap.recent_lane.stream
    if (<StreamState>stream).wrapper != wrapper:
        return NULL
    lane = <void*>pool.heap.recent_lane
    if (<StreamState>stream).kind == LEGACY:
        return lane
    if (
        (<StreamState>stream).unverified
        or (<StreamState>stream).kind == PER_THREAD
        and (<StreamState>stream).owner != current_thread_id
        or is_allocation and (<StreamState>stream).is_awaited
        or (<StreamState>stream).sighted_at
    ):
        return NULL
    if pool.protect_graphs and (is_allocation or (<StreamState>stream).kind != EXTERNAL):
        if driver_says_capturing(<Streams>streams, (<StreamState>stream).handle):
            return NULL
        if lane == <void*>pool.heap.recent_lane and (<Lane>lane).unasked != NULL:
            pool.parked.settle_unasked(<Lane>lane, None)
    # A simulated driver's answer is Python code, during which anything can happen.
    return lane if lane == <void*>pool.heap.recent_lane else NULL


cdef class DeviceCore:
    def __cinit__(
        self,
        Streams streams,
        int device,
        source,
        miss,
        review,
        ReleaseGuard guard not None,
        protect_graphs,
        list observers,
        BlockOrigins origins not None,
    ):
        self.origins = origins
        self.observers = observers
        self.review_at = self.careful_from = SIZE_MAX
        self.earlier_sightings = streams.capture_sightings
        self.streams = streams
        self.device = device
        self.miss = miss
        self.review = review
        self.guard = guard
        self.protect_graphs = protect_graphs
        streams.protects_graphs |= self.protect_graphs
        self.heap = Heap(streams, source)
        self.parked = ParkedBlocks(self.heap, device, protect_graphs)
        self.marks = {}
        self.owners = {}

    def __dealloc__(self):
        table_free(&self.numpy_blocks)

    cdef Block* allocate(self, size_t size) except NULL:
        """`size` is as it was asked for, and above 0."""
        cdef void* lane = routine_lane(self, True)
        cdef Block* block = NULL if lane == NULL else self.heap.take(<Lane>lane, round_up(size))
        if block == NULL:
            return self.allocate_slowly(size)
        count_allocation(self, self.heap.engine.steps)
        return noted(self, block)

    cdef Block* allocate_slowly(self, size_t size) except NULL:
        cdef Block* block = self.allocate_with_care(size)
        if self.guards is not None:
            try:
                self.guards.raise_findings()
            except BaseException:
                self.free(block)
                raise
        return block

    cdef Block* allocate_with_care(self, size_t size) except NULL:
        cdef ThreadState thread = self.streams.thread()
        cdef void* vouched = thread.vouched
        cdef list graphs = []
        cdef Lane lane
        if not thread.has_allocated:
            self.streams.prepare(thread)
        try:
            stream = self.streams.current(thread, self.device, True)
            if process_has_changed(self):
                self.streams.call_relaxed(self.review, self)
            lane = self.choose_lane(thread, stream)
            if self.parked.temporaries is not None and lane.graph is not None:
                return self.allocate_for_sharing(lane, size)
            if self.streams.capturing and self.protect_graphs and lane.graph is None:
                graphs = self.graphs_begun_by(thread)
            return self.allocate_from(lane, size, graphs)
        finally:
            thread.vouched = vouched

    cdef Block* allocate_for_sharing(self, Lane lane, size_t size) except NULL:
        """See Note [Shared temporaries]."""
        cdef Temporaries temporaries = self.parked.temporaries
        cdef Graph graph = lane.graph
        cdef Block* block
        if not graph.is_known():
            return self.allocate_from(lane, size, [])
        place = temporaries.place_of_call(temporaries.member(graph, lane.stream))
        block = self.allocate_from(temporaries.choose_lane(graph, lane, place), size, [])
        try:
            temporaries.note(graph, block, place)
        except BaseException:
            self.free(block)
            raise
        return block

    cdef Block* allocate_from(self, Lane lane, size_t size, list graphs) except NULL:
        cdef Block* block
        if self.guards is None:
            block = self.obtain(lane, size, 0)
        else:
            block = self.obtain_guarded(lane, size)
        count_allocation(self, self.heap.engine.steps)
        noted(self, block)
        for graph in graphs:
            self.mark(block, graph)
        self.announce(block, lane)
        return block

    cdef int stream_device(self) except -1:
        """Return the device whose current stream may be using this pool's memory."""
        return self.device

    cdef int meet(self, StreamState stream) except -1:
        if self.first_stream is None:
            self.first_stream = stream
        elif stream is not self.first_stream or stream.last_work is not None:
            self.guard.has_streams = True
        if stream.kind == EXTERNAL and not self.protect_graphs:
            self.guard.is_crowded = True  # its owner could capture unnoticed
        return 0

    cdef Lane choose_lane(self, ThreadState thread, StreamState stream):
        cdef Graph graph
        self.meet(stream)
        if stream.unverified:
            wrapper = self.streams.driver.current_stream(self.device)
            stream = self.streams.verify(stream, wrapper)
        if stream.is_awaited:
            self.streams.call_waiters(stream)
        if stream.kind == EXTERNAL:
            stream.has_allocated = True
            self.streams.add_waiter(stream, self.parked)
            self.parked.catch_up(stream)
        if self.protect_graphs and is_capturing(self.streams, stream):
            graph = self.parked.graph_of(thread, stream)
            if graph is not None:
                self.parked.watch(graph, stream)
                return self.parked.capture_lane(graph, self.heap.lane_of(stream))
        return self.heap.lane_of(stream)

    cdef list graphs_begun_by(self, ThreadState thread):
        """Return the graphs that this thread is capturing on streams that are not current."""
        cdef list graphs = []
        cdef StreamState stream
        cdef Graph graph
        for stream, _alive in self.streams.open_captures(self.stream_device()):
            if stream.capture_thread == thread.id:
                graph = self.parked.graph_of(thread, stream)
                if graph is not None:
                    self.parked.watch(graph, stream)
                    graphs.append(graph)
        return graphs

    cdef Block* obtain_guarded(self, Lane lane, size_t size) except NULL:
        if not self.guards.can_guard(lane):
            return self.guards.leave_unguarded(self.obtain(lane, size, 0))
        if self.is_pinned:
            self.poll()  # each of its drops has waited for a stream
        cdef bint tends_later = self.guards.can_tend_later(size)
        if not tends_later:
            self.guards.tend(lane, [])
        cdef Block* padded = self.obtain(lane, size, self.guards.padding(size))
        return self.guards.guard(padded, size, tends_later)

    cdef Block* obtain(self, Lane lane, size_t size, size_t padding) except NULL:
        cdef Block* block = NULL
        if not self.skips_cache or round_up(size) < SMALLEST_LARGE:
            block = self.heap.take(lane, round_up(size) + padding)
            # A loop that hands arrays to another stream comes here in every step.
            if block == NULL and self.parked.waiting_bytes >= size:
                self.poll()
                block = self.heap.take(lane, round_up(size) + padding)
        if block != NULL:
            return block
        cdef Request request = Request()
        request.heap = self.heap
        request.lane = lane
        request.size = round_up(size) + padding
        try:
            self.streams.call_relaxed(self.miss, self, request)
        except BaseException as error:
            if request.block != NULL:
                self.heap.retire(request.block)
                self.heap.put_back(request.block)
            if is_out_of_memory(error):
                for observer in list(self.observers):
                    observer.refused(self.device, round_up(size), lane.stream.number)
            raise
        self.cache_misses += request.grew
        self.heap.engine.steps = request.steps
        return request.block

    cdef Block* note(self, Block* block) except NULL:
        try:
            self.origins.note(block)
        except BaseException:
            self.heap.retire(block)
            self.heap.put_back(block)
            raise
        return block

    cdef int announce(self, Block* block, Lane lane) except -1:
        if not is_watched(self):
            return 0
        try:
            for observer in list(self.observers):
                stream, stack = lane.stream.number, self.origins.stack_of(block)
                observer.allocated(self.device, block.address, block.size, stream, stack)
            if self.allocations >= self.review_at:
                self.streams.call_relaxed(self.review, self)
        except BaseException:
            self.free(block)
            raise
        return 0

    cdef int free(self, Block* block) except -1:
        """Take a block back. Never waits, records an event or releases a segment."""
        cdef bint routine = False
        prefetch_neighbours(block)
        if block.marked and block.address in self.owners:
            return self.free_with_care(block, True, None)
        forget(self, block)
        try:
            routine = routine_lane(self, False) == block.lists.owner and not block.marked
        finally:
            if not routine:
                self.free_with_care(block, False, None)
            elif (<Lane>block.lists.owner).stream.kind == EXTERNAL and self.protect_graphs:
                self.parked.park_unasked(<Lane>block.lists.owner, block)
            else:
                self.heap.retire(block)
                self.heap.put_back(block)
        return 0

    cdef int free_with_care(self, Block* block, bint is_exported, StreamState stream) except -1:
        """`stream` is the one on which the block is dropped, or None for the current one."""
        cdef ThreadState thread
        cdef list users = []
        try:
            thread = self.streams.thread()
            if stream is None:
                stream = self.streams.current(thread, self.stream_device())
            self.meet(stream)
            users = self.other_users(thread, stream, block)
        except BaseException:
            # Nobody knows who uses the block, so it waits for everything that might.
            self.marks.pop(block.address, None)
            users = [None, *self.parked.graphs.values()]
            raise
        finally:
            if is_exported:  # the free by its last owner will find them
                self.marks[block.address] = users
                self.disown(block)
            else:
                self.put_away(block, users, stream)
        return 0

    cdef int put_away(self, Block* block, list users, StreamState stream) except -1:
        cdef Lane lane = <Lane>block.lists.owner
        try:
            if self.guards is not None:
                self.guards.note_drop(block)
            for observer in list(self.observers):
                observer.dropped(self.device, block.address, self.number_of(stream))
        finally:
            if users:
                self.parked.park(block, users)
            elif stream is lane.stream and self.is_unasked(stream):
                self.parked.park_unasked(self.heap.lane_of(stream), block)
            else:
                self.heap.retire(block)
                self.heap.put_back(block)
        return 0 if self.guards is None else self.guards.after_drop()

    cdef bint is_unasked(self, StreamState stream) except -1:
        """Whether the stream may be capturing unnoticed. See Note [Unasked drops]."""
        return self.protect_graphs and not may_ask(self.streams, stream)

    cdef int disown(self, Block* block) except -1:
        self.owners[block.address] -= 1
        if self.owners[block.address]:
            return 0
        del self.owners[block.address]
        return give_up(self, block)

    cdef size_t number_of(self, StreamState stream) noexcept:
        return 0 if stream is None or self.is_pinned else stream.number

    cdef list other_users(self, ThreadState thread, StreamState stream, Block* block):
        """Return the graphs and streams that may touch a block after its own stream."""
        cdef Lane lane = <Lane>block.lists.owner
        cdef list users = self.marks.pop(block.address) if block.marked else []
        cdef list capturing = []
        cdef bint is_exported = block.address in self.owners
        cdef StreamState other
        cdef Graph graph
        if stream is not lane.stream and stream not in users:
            users.append(stream)
        if self.protect_graphs:
            if is_capturing(self.streams, stream):
                graph = self.parked.graph_of(thread, stream)
                if graph is lane.graph is not None and graph.is_known() and not users:
                    return users  # the capture may reuse what it allocated itself
                capturing.append((stream, None))
            elif stream.sighted_at and self.is_unasked(stream):
                graph = lane.graph
                if graph is not None and graph.capture_id == stream.capture_id is not None:
                    if not (users or is_exported or self.streams.capturing):
                        return users  # it may do so too, if the next answer allows
                # The capture may be over, and holding what is newer would have no bound.
                if block.epoch < stream.sighted_at:
                    capturing.append((stream, None))
            for other, alive in self.streams.open_captures(stream.device):
                # What another thread allocates and drops meanwhile is its own business:
                # holding that too would make a busy thread grow without bound.
                if (
                    other.capture_thread == thread.id
                    or block.epoch < other.capture_epoch
                    or other is lane.stream
                    or other in users
                ):
                    capturing.append((other, alive))
        for other, _alive in capturing:
            graph = self.parked.graph_of(thread, other)
            if graph is not None and graph not in users:
                self.parked.watch(graph, other)
                users.append(graph)
        if lane.graph is not None and lane.graph not in users:
            users.append(lane.graph)
        elif lane.graph is None and is_sharing(lane):
            users.append(None)  # it has outlived its graph, and goes back to the others
        if (users or is_exported) and stream not in users and self.is_unasked(stream):
            users.append(stream)
        return users

    cdef int mark(self, Block* block, user) except -1:
        cdef list users = self.marks.setdefault(block.address, [])
        block.marked = True
        if user not in users:
            users.append(user)
        return 0

    cdef int record_stream(self, Block* block, stream) except -1:
        cdef ThreadState thread = self.streams.thread()
        cdef void* vouched = thread.vouched
        cdef StreamState state
        try:
            state = self.streams.vouch_for(thread, stream)
            if stream.ptr == 0 and self.streams.null_is_per_thread:
                # As an argument, though not as the current stream, it is still the legacy one.
                self.mark(block, self.streams.default_stream(thread, 0, state.device))
            self.record_state(block, state)
            self.streams.call_waiters(state)
        finally:
            thread.vouched = vouched
        return 0

    cdef int record_state(self, Block* block, StreamState state) except -1:
        cdef Graph graph
        self.meet(state)
        if state is not (<Lane>block.lists.owner).stream:
            self.mark(block, state)
        if self.protect_graphs and is_capturing(self.streams, state):
            graph = self.parked.graph_of(self.streams.thread(), state)
            if graph is not None:
                self.parked.watch(graph, state)
                if graph is not (<Lane>block.lists.owner).graph:
                    self.mark(block, graph)
        return 0

    cdef Block* allocate_raw(self, size_t size, bint for_numpy) except NULL:
        """Allocate a block that `free_raw` finds by its address."""
        return DeviceCore.keep_raw(self, self.allocate(size), for_numpy)

    cdef Block* keep_raw(self, Block* block, bint for_numpy) except NULL:
        if table_add(&self.numpy_blocks, block) if for_numpy else add_raw(self.origins, block):
            return block
        self.free(block)
        raise MemoryError("no host memory is left for the pool's own books")

    cdef Block* pop_raw(self, uintptr_t address, bint from_numpy) noexcept:
        if from_numpy:
            return table_pop(&self.numpy_blocks, address)
        return remove_raw(self.origins, address)

    cdef bint free_raw(self, uintptr_t address, bint from_numpy) except -1:
        """Return whether the address was a live raw allocation of this pool."""
        cdef Block* block = self.pop_raw(address, from_numpy)
        if block != NULL:
            give_up(self, block)
        return block != NULL

    @property
    def next_review(self):
        return self.review_at

    @next_review.setter
    def next_review(self, size_t allocations):
        self.review_at = allocations
        self.careful_from = 0 if self.skips_cache else allocations

    def skip_cache(self, bint skips):
        """Have each large request go to the slow path, which then decides where it goes."""
        self.skips_cache = skips
        self.next_review = self.review_at

    def poll(self):
        """Take back the parked blocks that are safe by now, without waiting."""
        cdef ParkedBlocks parked
        cdef StreamState stream
        for parked in list(self.streams.graph_keepers):
            parked.reap_graphs()
        if not self.parked.fences:
            return
        stream = self.streams.current(self.streams.thread(), self.stream_device())
        if not is_capturing(self.streams, stream):
            mode = self.streams.relax()
            try:
                self.parked.poll_fences()
            finally:
                self.streams.restore(mode)

    def share(self):
        """Wait for the device, and let any stream have what was idle or waiting.

        Return whether there could be any such memory.
        """
        if self.heap.lanes_made <= 1 and not self.parked.waiting_bytes:
            return False
        self.heap.share(self.parked.barrier())
        return True

    def bytes_behind_barrier(self):
        """Return what waits for streams, or is idle in the lanes of streams that are gone."""
        cdef size_t total = self.parked.waiting_bytes - self.parked.unasked_bytes
        cdef bint is_gone
        cdef Block* block
        cdef Lane lane
        for lane in list(self.heap.lanes.values()):
            # Programs wrap a living external stream anew for each call.
            if lane.stream.kind == EXTERNAL:
                is_gone = self.streams.is_lost(lane.stream)
            else:
                is_gone = lane.stream.kind != LEGACY and lane.stream.wrapper == NULL
            if is_gone and lane.graph is None:
                total += lane.lists.free_bytes
                block = lane.unasked
                while block != NULL:
                    total += block.size
                    block = block.next
        return total

    def watch_process(self, list notices):
        """Call `review` before the first allocation after an import or a new notice.

        None ends the watch.
        """
        if notices is None:
            self.changes_seen = 0
        else:
            self.modules, self.notices = sys.modules, notices
            self.changes_seen = process_changes(self)

    def is_capturing(self):
        """Whether a capture is known to be open. It also notes the current stream."""
        cdef int device = self.stream_device()
        cdef StreamState stream = self.streams.current(self.streams.thread(), device)
        self.meet(stream)
        self.guard.has_streams |= not may_ask(self.streams, stream)
        capturing = is_capturing(self.streams, stream) or self.streams.open_captures(device)
        capturing = capturing or stream.sighted_at
        if capturing or self.streams.capture_sightings != self.earlier_sightings:
            self.guard.is_crowded = True
        return bool(capturing)

    def may_have_captured(self):
        """Whether a graph may have been captured since the pool was first used."""
        if self.is_capturing() or self.streams.capture_sightings != self.earlier_sightings:
            return True
        return not self.protect_graphs and self.guard.is_crowded  # it could have missed one

    def may_wait_rarely(self):
        """As the guard's, and not under a stream that could be capturing unnoticed."""
        cdef StreamState stream = self.streams.current(
            self.streams.thread(), self.stream_device()
        )
        self.is_capturing()  # which tells the guard
        if self.guard.may_wait_rarely() and self.heap.source.has_other_devices():
            self.guard.is_crowded = True
        return self.guard.may_wait_rarely() and bool(may_ask(self.streams, stream))

    def is_stream_idle(self):
        """Whether the current stream's work is done. Not while any capture is open."""
        cdef StreamState stream = self.streams.current(
            self.streams.thread(), self.stream_device()
        )
        if not may_ask(self.streams, stream):
            return False
        return self.streams.driver.stream_is_idle(stream.handle)

    def highest_live_bytes(self):
        return max(self.earlier_peak, peak_live_bytes(self))

    def take_recent_peak(self):
        """Return the most that has been live since the last call."""
        cdef size_t peak = self.recent_peak
        self.older_peak = peak_live_bytes(self)
        self.recent_peak = self.heap.live_bytes
        return peak

    cpdef size_t free_bytes(self) except? 0:
        cdef size_t held = self.parked.graph_bytes() + self.parked.waiting_bytes
        held += self.heap.engine.slack_bytes
        held += self.heap.guard_bytes + self.heap.quarantined_bytes
        held -= self.parked.unasked_bytes
        held += self.heap.live_bytes
        return self.heap.reserved_bytes + overflow_bytes(self.heap) - held

    cpdef size_t reusable_bytes(self) except? 0:
        """What users are told is free: the quarantine gives way, so it counts."""
        return self.free_bytes() + self.heap.quarantined_bytes

    def total_bytes(self):
        return self.heap.live_bytes + self.reusable_bytes()

    def free_blocks(self):
        return self.heap.engine.free_blocks + self.heap.engine.slabs_with_room

    def reset_peak(self):
        self.earlier_peak = max(self.earlier_peak, peak_live_bytes(self))
        self.older_peak = self.recent_peak = self.heap.live_bytes
        self.heap.peak_reserved_bytes = self.heap.reserved_bytes
        self.heap.peak_overflow_bytes = overflow_bytes(self.heap)
        self.origins.sites.reset_peak()
