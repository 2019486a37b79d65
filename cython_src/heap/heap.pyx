"""One device's memory: the lanes that own its free blocks, and cutting blocks from them.

Note [Lanes]
A dropped block may still be in use by queued kernels, so it returns to the lane of the
stream that allocated it. The shared lists hold what no kernel can be using: memory
that is new, or was dropped before a barrier. Any lane may take from it.

Note [Calling out]
Any Python call or new container can run finalizers or switch threads, and so re-enter
the heap. Lists and counters are consistent at each such point, and no free block's
pointer is kept across one. Snapshots are taken with `list(x)`: before Python 3.12,
`x.copy()` and `x[:]` can collect garbage after they have read the length.

Overwriting an attribute can call out too. Cython up to 3.3.0 finalises the old value
while the attribute still points to it, so a local `_displaced` keeps it alive until then.
"""

import time
import weakref

cimport cython
from libc.stdint cimport SIZE_MAX, UINT32_MAX, int64_t, uint32_t
from libc.stdlib cimport calloc, free

from ..blocks.best_fit cimport (
    Search, cut_at, cut_best, cut_block, find, find_overlooked, give_back, reassign, transfer
)
from ..blocks.event_log cimport LOGGED_EVENTS, Event, has_size, log_event
from ..blocks.nodes cimport (
    ALIGNMENT,
    GUARDED,
    DROPPED,
    IN_USE,
    LARGEST_SLOT,
    OVERFLOW,
    PAGED,
    QUARANTINED,
    RESERVE,
    SINGLE,
    SLOT,
    SMALL,
    SPLIT,
    STITCHED,
    UNTOUCHED,
    free_chunks,
    padded_of,
    push,
    recycle_node,
    stock_nodes,
    unlink,
)
from ..blocks.slabs cimport close_empty_slabs, give_back_slot, open_slab, slab_size, take_slot
from ..blocks.stitches cimport (
    View,
    cut_pieces,
    find_in_views,
    first_piece,
    gather_holes,
    list_view,
    unlist_view,
    view_of,
)

cdef size_t LARGEST_SEGMENT = <size_t>1 << 47

cdef enum:
    # See Note [Stranding].
    SLACK_DIVISOR = 4
    LARGEST_SPLIT_RATIO = 8

SMALL_TIER, SINGLE_TIER = <int>SMALL, <int>SINGLE
SPLIT_TIER, RESERVE_TIER, PAGED_TIER = <int>SPLIT, <int>RESERVE, <int>PAGED
LARGE_REQUEST = <int>SMALLEST_LARGE
SPLIT_RATIO = <int>LARGEST_SPLIT_RATIO


cdef inline Search* plan(
    Search* search,
    FreeLists* lists,
    size_t size,
    size_t mask,
    Ceilings* ceilings,
    uint32_t before,
) noexcept:
    """Write the searches of one owner's lists, and return where the next go."""
    cdef int tier
    for tier in range(<int>OVERFLOW):
        if ceilings.of[tier] and lists.bins[tier].levels:
            search[0] = Search(&lists.bins[tier], size, ceilings.of[tier], mask, before, False)
            search += 1
    if ceilings.to_split > size and lists.bins[<int>SINGLE].levels:
        search[0] = Search(
            &lists.bins[<int>SINGLE], size, ceilings.to_split, mask, before, True
        )
        search += 1
    return search


cdef inline size_t spent_budget(Heap heap) noexcept:
    return heap.engine.slack_bytes + heap.engine.tier_bytes[<int>SPLIT]


cdef inline size_t unspent_budget(Heap heap) noexcept:
    return heap.stranding_budget - min(spent_budget(heap), heap.stranding_budget)


cdef inline size_t single_ceiling(Heap heap, size_t size) noexcept:
    cdef size_t budget = 0 if heap.uses_arena else unspent_budget(heap)
    return size + max(min(budget, size // SLACK_DIVISOR), -size & (heap.granule - 1))


cdef inline void set_usual_ceilings(Ceilings* ceilings, Heap heap, size_t size) noexcept:
    ceilings.of[<int>RESERVE] = SIZE_MAX  # which is there to be split
    ceilings.of[<int>PAGED] = SIZE_MAX if heap.uses_arena and size >= SMALLEST_LARGE else 0
    if size < SMALLEST_LARGE:
        ceilings.of[<int>SMALL] = SIZE_MAX
        ceilings.of[<int>SINGLE] = ceilings.of[<int>SPLIT] = ceilings.to_split = 0
        return
    ceilings.of[<int>SMALL] = 0
    ceilings.of[<int>SINGLE] = single_ceiling(heap, size)
    ceilings.of[<int>SPLIT] = size * LARGEST_SPLIT_RATIO
    if heap.uses_arena:  # split segments are left to fall idle
        ceilings.of[<int>SPLIT] = 0
    ceilings.to_split = min(unspent_budget(heap), ceilings.of[<int>SPLIT])


cdef inline size_t mask_for(Heap heap, size_t size) noexcept:
    return heap.page_mask if size > heap.page_mask else 0


cdef inline Block* find_paged(Heap heap, Lane lane, size_t size) noexcept:
    cdef Search search = Search(
        &lane.lists.bins[<int>PAGED], size, SIZE_MAX, 0, UINT32_MAX, False
    )
    cdef Block* own = find(&heap.engine, &search)
    cdef Block* shared
    if size >= heap.few_pages or own == NULL or not lane.shared.free_bytes:
        return own
    search.bins = &lane.shared.bins[<int>PAGED]  # the rest of a page that is in use anyway
    shared = find(&heap.engine, &search)
    return shared if shared != NULL and shared.size < own.size else own


cdef inline Block* cut_paged(Heap heap, Block* hole, size_t size, Lane lane) noexcept:
    """A survivor keeps whole pages from being stitched, so the smaller blocks stay together."""
    cdef size_t offset
    if hole == NULL:
        return NULL
    offset = hole.size - size if size < heap.few_pages else 0
    return cut_at(&heap.engine, hole, hole.address + offset, size, &lane.lists)


cdef inline Block* cut_nearby(Heap heap, Lane lane, size_t size) noexcept:
    """Make only the searches that serve most requests."""
    cdef Search search = Search(
        &lane.lists.bins[<int>SMALL], size, SIZE_MAX, mask_for(heap, size), UINT32_MAX, False
    )
    cdef Block* block = NULL
    if size < SMALLEST_LARGE:
        return cut_best(&heap.engine, &search, &lane.lists)
    # Segments of the right size come first, so the part of a loop that has settled stays put.
    search.bins = &lane.lists.bins[<int>SINGLE]
    if search.bins.levels:
        search.ceiling = single_ceiling(heap, size)
        block = cut_best(&heap.engine, &search, &lane.lists)
    if block == NULL and heap.uses_arena:
        return cut_paged(heap, find_paged(heap, lane, size), size, lane)
    return block


@cython.final
cdef class Lane:
    def __cinit__(self, StreamState stream):
        self.stream = stream
        self.lists.owner = <void*>self


@cython.final
cdef class Heap:
    def __cinit__(self, Streams streams, source):
        self.streams = streams
        self.source = source
        self.source_is_idle = source.is_idle
        self.clock = time.perf_counter if streams.driver is None else streams.driver.clock
        self.granule = ALIGNMENT
        self.segments = {}
        self.lazy_segments = {}
        self.lanes = {}
        self.calls_in_flight = set()

    def __dealloc__(self):
        free_chunks(&self.engine)
        free(self.log.events)

    cdef Lane lane_of(self, StreamState stream):
        cdef Lane lane = self.recent_lane
        if lane is None or lane.stream is not stream:
            lane = self.lanes.get(stream)
            if lane is None:
                lane = self.add_lane(stream, Lane(stream))
            _displaced = self.recent_lane
            self.recent_lane = lane
        return lane

    cdef Lane add_lane(self, key, Lane lane):
        cdef Lane other
        if <size_t>len(self.lanes) >= self.lanes_to_sweep_at:
            self.sweep_lanes()
        if lane.shared == NULL:
            lane.shared = &self.shared
        # A lone stream merges with shared neighbours, so that its memory is one list.
        # Two would take a reserve from each other, at a barrier each time.
        if self.lanes_made == 0:
            lane.lists.merges_with = &self.shared
        elif self.lanes_made == 1:
            for other in self.lanes.values():
                other.lists.merges_with = NULL
        self.lanes_made += 1
        return self.lanes.setdefault(key, lane)

    cdef int sweep_lanes(self) except -1:
        """Drop the empty lanes that no call in progress, graph or other lane holds."""
        cdef Lane lane
        for key in list(self.lanes):
            lane = self.lanes.get(key)
            if lane is None:
                continue
            survivor = weakref.ref(lane)
            if lane.lists.taken == 0 and lane.lists.free_bytes == 0 and lane.unasked == NULL:
                del self.lanes[key]
                lane = None
                lane = survivor()
                if lane is not None:
                    self.lanes[key] = lane
        self.lanes_to_sweep_at = 2 * len(self.lanes) + 16
        return 0

    cdef Block* cut(self, Lane lane, size_t size, Ceilings* ceilings) noexcept:
        cdef Search searches[3 * (<int>TIERS + 1)]
        cdef Search* search = searches
        cdef Block* block = NULL
        cdef size_t mask = mask_for(self, size)
        cdef int count, i
        search = plan(search, &lane.lists, size, mask, ceilings, UINT32_MAX)
        if lane.borrows_before:
            search = plan(search, &lane.home.lists, size, mask, ceilings, lane.borrows_before)
        if lane.shared != &lane.lists:
            search = plan(search, lane.shared, size, mask, ceilings, UINT32_MAX)
        count = search - searches
        for i in range(count):
            block = find(&self.engine, &searches[i])
            if block != NULL:
                break
        else:
            # The alternative is a driver call, so a full search is cheap by comparison.
            for i in range(count):
                block = find_overlooked(&self.engine, &searches[i])
                if block != NULL:
                    break
            else:
                return NULL
        if lane.borrows_before and block.lists == &lane.home.lists:
            lane.has_borrowed = True
        if block.tier == PAGED:
            return cut_paged(self, block, size, lane)
        return cut_block(&self.engine, block, &searches[i], &lane.lists)

    cdef Block* take(self, Lane lane, size_t size) noexcept:
        """Return a block from the cache, or NULL."""
        cdef Block* block = NULL
        cdef Ceilings ceilings
        self.engine.steps = 0
        if size > LARGEST_SEGMENT or not stock_nodes(&self.engine):
            return NULL
        # A capture takes no slots: its graph would hold a whole slab for each size.
        if size <= LARGEST_SLOT and lane.home is None and not size & mask_for(self, size):
            block = take_slot(&self.engine, &lane.lists, size)
            if block == NULL:
                set_usual_ceilings(&ceilings, self, size)
                block = self.cut(lane, slab_size(size), &ceilings)
                if block != NULL:
                    open_slab(&self.engine, block, size)
                    block = take_slot(&self.engine, &lane.lists, size)
        if block == NULL:
            block = cut_nearby(self, lane, size)
        if block == NULL:
            set_usual_ceilings(&ceilings, self, size)
            if lane.home is None and self.trusts(size):  # a graph keeps its blocks for good
                ceilings.of[<int>SPLIT] = ceilings.to_split = SIZE_MAX
            block = self.cut(lane, size, &ceilings)
            # A capture goes to the slow path, which keeps the view for its graph.
            if block == NULL and ceilings.of[<int>PAGED] and lane.home is None:
                block = self.cut_from_views(lane, size)
        return self.lend(block)

    cdef Block* take_within(self, Lane lane, size_t size, Ceilings* ceilings) noexcept:
        self.engine.steps = 0
        if size > LARGEST_SEGMENT or not stock_nodes(&self.engine):
            return NULL
        return self.lend(self.cut(lane, size, ceilings))

    cdef int list_lenders(self, Lane lane, Lender* lenders) noexcept:
        """Write down where `cut` would look, and return how many places: at most 3."""
        lenders[0] = Lender(&lane.lists, UINT32_MAX)
        lenders[1] = Lender(lane.shared, UINT32_MAX)
        if lane.borrows_before:
            lenders[2] = Lender(&lane.home.lists, lane.borrows_before)
        return 3 if lane.borrows_before else 2

    cdef void gather(self, Lane lane, Stitch* stitch) noexcept:
        cdef Lender lenders[3]
        gather_holes(stitch, lenders, self.list_lenders(lane, lenders))

    cdef Block* cut_stitched(self, Lane lane, Stitch* stitch) noexcept:
        if lane.borrows_before:
            lane.has_borrowed = True
        unlist_view(self.views, stitch.view)
        list_view(self.views, stitch.view)
        return cut_pieces(&self.engine, stitch, &lane.lists)

    cdef Block* cut_from_views(self, Lane lane, size_t size) noexcept:
        cdef Stitch stitch
        if self.views == NULL or self.views.newest == NULL:
            return NULL
        self.gather(lane, &stitch)
        if not find_in_views(&stitch, self.views, size):
            return NULL
        return self.cut_stitched(lane, &stitch)

    cdef Block* lend(self, Block* block) noexcept:
        if block != NULL:
            block.state = IN_USE
            block.history = UNTOUCHED if block.epoch == 0 else DROPPED
            block.epoch = self.streams.epoch
            push(&self.engine.in_use, block)
            self.live_bytes += block.size
            self.live_blocks += 1
            if block.size >= SMALLEST_LARGE:
                self.live_large_blocks += 1
                log_event(&self.log, Event(block.size, block.address, block.lists))
        return block

    cdef void retire(self, Block* block) noexcept:
        """End a block's use. The caller then parks it or puts it back."""
        unlink(&self.engine.in_use, block)
        block.epoch = self.streams.epoch
        block.marked = False
        block.history = DROPPED
        self.live_bytes -= block.size
        self.live_blocks -= 1
        if block.size >= SMALLEST_LARGE:
            self.live_large_blocks -= 1
            if block.tier != GUARDED:  # whose memory is in use until it leaves the quarantine
                log_event(&self.log, Event(-<int64_t>block.size, block.address, block.lists))

    cdef void put_back(self, Block* block) noexcept:
        if block.tier == SLOT:
            give_back_slot(&self.engine, block)
            return
        if block.tier >= STITCHED:
            if block.tier == STITCHED:
                self.unstitch(block)
            else:
                self.quarantine(block)
            return
        if (<Lane>block.lists.owner).home is not None:
            if (<Lane>block.lists.owner).graph is None:
                reassign(block, &(<Lane>block.lists.owner).home.lists)
        give_back(&self.engine, block)

    cdef void quarantine(self, Block* block) noexcept:
        block.state = QUARANTINED
        block.marked = True  # as new to the quarantine
        push(&self.quarantined, block)
        self.guard_bytes -= padded_of(block).size - block.size
        self.quarantined_bytes += padded_of(block).size

    cdef void unstitch(self, Block* block) noexcept:
        cdef View* view = view_of(block)
        cdef Block* piece
        cdef Block* following = first_piece(block)
        while following != NULL:
            piece, following = following, following.next
            piece.epoch = block.epoch
            piece.history = DROPPED
            self.put_back(piece)
        view.blocks -= 1
        view.epoch = max(view.epoch, block.epoch)
        unlist_view(self.views, view)
        list_view(self.views, view)
        recycle_node(&self.engine, block)

    cdef int count_time(self, double start) except -1:
        cdef double end = self.clock()
        self.driver_seconds += end - start
        return 0

    @property
    def arena_bytes(self):
        return self.engine.tier_bytes[<int>PAGED]

    @property
    def small_bytes(self):
        return self.engine.tier_bytes[<int>SMALL]

    @property
    def reserve_bytes(self):
        return self.engine.tier_bytes[<int>RESERVE]

    @property
    def host_bytes(self):
        return self.engine.tier_bytes[<int>OVERFLOW]

    def start_log(self):
        """Record large blocks from now on, if the host has the memory for that."""
        if self.log.events == NULL:
            self.log.events = <Event*>calloc(LOGGED_EVENTS, sizeof(Event))

    def log_flush(self):
        log_event(&self.log, Event(0, 0, NULL))

    cpdef bint trusts(self, size_t size) noexcept:
        return self.is_trusting and size >= SMALLEST_LARGE and has_size(&self.trusted, size)

    def spent_budget(self):
        return spent_budget(self)

    cpdef size_t room(self) noexcept:
        """Return how much more may be reserved under the limit."""
        cdef size_t spoken_for = self.reserved_bytes + self.bytes_in_flight
        if self.limit == 0:
            return LARGEST_SEGMENT
        return min(self.limit - min(spoken_for, self.limit), LARGEST_SEGMENT)

    cpdef size_t host_room(self) noexcept:
        cdef size_t held = self.engine.tier_bytes[<int>OVERFLOW] + self.host_bytes_in_flight
        return self.host_limit - min(held, self.host_limit)

    cdef int share(self, unsigned int before) except -1:
        """Offer every stream what was dropped before the barrier at epoch `before`."""
        cdef Lane lane
        for lane in self.lanes.values():
            if lane.graph is None and lane.shared != &lane.lists:
                close_empty_slabs(&self.engine, &lane.lists)
                transfer(&self.engine, &lane.lists, lane.shared, before)
        return 0
