"""Plays a script on a copy of a heap, which calls no driver. See Note [Trusted sizes]."""

cimport cython
from libc.stdint cimport INT64_MAX, SIZE_MAX, UINT32_MAX, int64_t
from libc.stdlib cimport free

from ..blocks.address_table cimport AddressTable, table_add, table_free, table_get, table_pop
from ..blocks.best_fit cimport Search, add_segment, find, give_back, remove_segment
from ..blocks.nodes cimport (
    ALIGNMENT,
    FREE,
    IN_USE,
    PARKED,
    PIECE,
    RESERVE,
    SINGLE,
    SLACK,
    SPLIT,
    Block,
    FreeLists,
    new_node,
    stock_nodes,
)
from .forecast cimport FLUSH, Script, Step, zeros
from .heap cimport Heap, Lane
from .request cimport Request
from .segments cimport Segment


def trust(Heap heap not None, Script script):
    """Let this script's sizes, and no others, cut any hole. None ends all trust."""
    heap.is_trusting = script is not None
    if script is not None:
        heap.trusted = script.trusted


cdef inline bint serves_large_blocks(Segment segment) noexcept:
    return segment.first.tier in (SINGLE, SPLIT, RESERVE)


cdef inline bint is_lent(Block* block) noexcept:
    return block.state in (IN_USE, PIECE)  # the latter holds a guarded block


@cython.final
cdef class Rehearsal:
    """What would happen if the heap trusted a script, and the source had `room` to give.

    Attributes:
        steps_done: How many fit.
        is_hopeless: The next needs more than all the memory, however it were cut.
        work: The blocks copied and the steps taken, each of which costs about the same.
    """

    cdef Heap heap
    cdef Script script
    cdef list lanes
    cdef Request request
    cdef AddressTable copies
    cdef Block** blocks  # by their numbers in the script
    cdef int64_t room
    cdef int64_t headroom
    cdef readonly int steps_done
    cdef readonly bint is_hopeless
    cdef readonly size_t work

    def __cinit__(self, Heap real not None, Script script not None, room, headroom):
        cdef Lane lane
        self.script, self.room, self.headroom = script, room, headroom
        self.blocks = <Block**>zeros(script.blocks, sizeof(Block*))
        self.request = Request()
        self.request.heap = self.heap = Heap(real.streams, real.source)
        self.heap.lanes_made, self.heap.granule = real.lanes_made, real.granule
        self.heap.stranding_budget = real.stranding_budget
        trust(self.heap, script)
        self.lanes = [Lane(None) for _ in range(script.past.lane_count)]
        for lane in self.lanes:
            lane.shared = &self.heap.shared
            lane.lists.merges_with = &self.heap.shared if real.lanes_made <= 1 else NULL
            self.heap.lanes[lane] = lane
        if self.copy(real):
            self.play()
        self.work += self.steps_done

    def __dealloc__(self):
        table_free(&self.copies)
        free(self.blocks)

    cdef bint copy(self, Heap real) except -1:
        """Nothing here calls out. Return False if the host's memory runs out."""
        cdef Segment segment
        cdef Block* block
        cdef int number
        for segment in real.segments:
            if serves_large_blocks(segment) and not self.copy_segment(segment.first):
                return False
        for segment in real.segments:
            if serves_large_blocks(segment):
                self.list_free_blocks(real, segment.first)
        self.work = self.copies.count
        for number in range(self.script.past.count):
            if self.script.past.is_live(number):
                block = table_pop(&self.copies, self.script.past.events[number].address)
                self.blocks[number] = block if block != NULL and block.state == IN_USE else NULL
        return True

    cdef bint copy_segment(self, Block* block) noexcept:
        cdef Block* last = NULL
        cdef Block* copy
        while block != NULL:
            if not stock_nodes(&self.heap.engine):
                return False
            copy = new_node(&self.heap.engine)
            copy[0] = block[0]
            copy.before, copy.after, copy.lists = last, NULL, self.lists_like(block)
            if last != NULL:
                last.after = copy
            self.heap.engine.tier_bytes[block.tier] += block.size
            self.heap.reserved_bytes += block.size
            if is_lent(block):
                self.heap.lend(copy)
            elif block.state == SLACK:
                self.heap.engine.slack_bytes += block.size
            else:
                copy.state = PARKED  # for good, unless it is listed below
            if not table_add(&self.copies, copy):
                return False
            last, block = copy, block.after
        return True

    cdef FreeLists* lists_like(self, Block* block) noexcept:
        cdef int number
        for number in range(self.script.past.lane_count):
            if block.lists == self.script.past.lanes[number]:
                return &(<Lane>self.lanes[number]).lists
        # The script may drop a lent block, which needs a lane to go back to.
        return &(<Lane>self.lanes[0]).lists if is_lent(block) else &self.heap.shared

    cdef void list_free_blocks(self, Heap real, Block* block) noexcept:
        """Each list is copied from its end, since its order decides among equal holes."""
        cdef Block* listed
        while block != NULL:
            if block.state == FREE and block.next == NULL:
                listed = block
                if block.lists != &real.shared and (<Lane>block.lists.owner).graph is not None:
                    listed = NULL
                while listed != NULL:
                    give_back(&self.heap.engine, table_get(&self.copies, listed.address))
                    listed = listed.prev
            block = block.after

    cdef int play(self) except -1:
        cdef Step* step
        cdef Block* block
        self.release(-self.room)
        while self.steps_done < self.script.count:
            step = &self.script.steps[self.steps_done]
            block = self.blocks[step.block]
            if step.lane == FLUSH:
                self.release(INT64_MAX)
            elif step.size:
                self.blocks[step.block] = self.allocate(self.lanes[step.lane], step.size)
                if self.blocks[step.block] == NULL:
                    self.is_hopeless = <int64_t>(self.heap.live_bytes + step.size) > (
                        <int64_t>self.heap.reserved_bytes + self.room
                    )
                    break
            elif block != NULL:
                self.blocks[step.block] = NULL
                self.heap.retire(block)
                self.heap.put_back(block)
            self.steps_done += 1
        return 0

    cdef Block* allocate(self, Lane lane, size_t size) except? NULL:
        """A miss takes the steps that `Segments` takes while it trusts."""
        cdef int64_t rounded = size + (-size & (self.heap.granule - 1))
        cdef Block* block = self.heap.take(lane, size)
        if block == NULL and rounded > self.room and self.heap.lanes_made > 1:
            self.heap.share(UINT32_MAX)
            block = self.heap.take(lane, size)
        if block != NULL:
            return block
        if rounded > self.room:
            self.release(rounded + self.headroom - self.room)
        if rounded <= self.room and stock_nodes(&self.heap.engine):
            add_segment(&self.heap.engine, &self.heap.shared, 0, rounded, SINGLE)
            self.heap.reserved_bytes += rounded
            self.room -= rounded
            return self.heap.take(lane, size)
        self.request.lane, self.request.size = lane, size
        self.request.cut(SPLIT, SIZE_MAX, 0)
        return self.request.block

    cdef void release(self, int64_t wanted) noexcept:
        cdef Block* smallest
        cdef Block* block
        cdef Lane lane
        while wanted > 0:
            smallest = self.smallest_idle(&self.heap.shared)
            for lane in self.lanes:
                block = self.smallest_idle(&lane.lists)
                if block != NULL and (smallest == NULL or block.size < smallest.size):
                    smallest = block
            if smallest == NULL:
                return
            wanted -= smallest.size
            self.room += smallest.size
            self.heap.reserved_bytes -= smallest.size
            remove_segment(&self.heap.engine, smallest)

    cdef Block* smallest_idle(self, FreeLists* lists) noexcept:
        cdef Search search = Search(
            &lists.bins[<int>SINGLE], ALIGNMENT, SIZE_MAX, 0, UINT32_MAX, False
        )
        return find(&self.heap.engine, &search)
