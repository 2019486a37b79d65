"""A pool of host memory, whose lanes are NUMA nodes and size classes, not streams.

Note [Pinned classes]
Nothing keeps the host side of a copy alive, and the copy may be on any stream of any
device. Such programs work on CuPy's pool as long as they ask for nothing more of the
same power-of-two size. So each such class has a lane, and memory leaves it as device
memory leaves a stream: across a barrier. The staging of transfers has a lane too, since
CuPy would not have asked for it.
"""

import mmap

cimport cython
from libc.stdint cimport uintptr_t

from ..blocks.nodes cimport Block, round_up
from ..driver.streams cimport LEGACY, StreamState, ThreadState, is_capturing
from ..heap.heap cimport Lane
from ..heap.request cimport Request
from .device cimport DeviceCore, count_allocation, forget, give_up, is_watched, noted


cdef extern from "compiler.h":
    int leading_zeros(unsigned long long) nogil

cdef enum:
    SHARED = 0  # a node's first lane; no size is of this class
    STAGING = 1  # nor of this
    CLASSES = 65


@cython.final
cdef class HostCore(DeviceCore):
    def __cinit__(self):
        self.is_pinned = self.streams.driver is not None
        self.follows_gpu = self.heap.source.follows_gpu
        self.context_device = self.heap.source.context_device
        self.no_stream = StreamState(LEGACY, -1, 0)
        self.lanes_by_device = []
        self.lanes_by_node = {}
        self.active_devices = set()
        self.heap.page_mask = mmap.PAGESIZE - 1
        self.parked.device = -1

    cdef int stream_device(self) except -1:
        return self.streams.device()

    cdef list open_lanes(self, int device):
        node = self.heap.source.node_of(device) if self.follows_gpu else None
        cdef list lanes = self.lanes_by_node.setdefault(node, [None] * CLASSES)
        if lanes[SHARED] is None:
            self.open_lane(lanes, SHARED)
        while len(self.lanes_by_device) <= device + 1:
            self.lanes_by_device.append(None)
        self.lanes_by_device[device + 1] = lanes
        return lanes

    cdef Lane open_lane(self, list lanes, int size_class):
        cdef Lane lane = Lane(self.no_stream)
        lane.shared = &(lane if size_class == SHARED else <Lane>lanes[SHARED]).lists
        self.heap.add_lane(object(), lane)
        if lanes[size_class] is None:  # another thread may have won
            lanes[size_class] = lane
        return lanes[size_class]

    cdef inline int class_of(self, size_t size) noexcept:
        return 64 - leading_zeros(size - 1) if self.is_pinned else SHARED

    cdef inline Lane lane_for(self, size_t size, bint thorough):
        return self.lane_of_class(self.class_of(size), thorough)

    cdef inline Lane lane_of_class(self, int size_class, bint thorough):
        cdef int device = -1
        cdef list lanes = None
        cdef Lane lane
        if self.follows_gpu:
            if self.is_pinned:
                device = self.streams.device()
            else:
                device = self.context_device(thorough)
        if device + 1 < len(self.lanes_by_device):
            lanes = <list>self.lanes_by_device[device + 1]
        if lanes is None:
            lanes = self.open_lanes(device)
        lane = <Lane>lanes[size_class]
        return self.open_lane(lanes, size_class) if lane is None else lane

    def is_for_staging(self, Request request not None):
        cdef list lanes
        for lanes in self.lanes_by_node.values():
            if lanes[STAGING] is request.lane:
                return True
        return False

    def try_other_nodes(self, Request request not None, serve):
        """Call `serve(pool, request)` as if from each other node: far memory beats none."""
        cdef Lane home = request.lane
        cdef int size_class = self.class_of(request.size)
        cdef list lanes
        try:
            for lanes in list(self.lanes_by_node.values()):
                if lanes[SHARED] is not None and lanes[size_class] is not home:
                    request.lane = lanes[size_class] or self.open_lane(lanes, size_class)
                    if serve(self, request):
                        return True
        finally:
            request.lane = home
        return False

    cdef inline bint is_routine(self) noexcept:
        return not (is_watched(self) or len(self.streams.capturing))

    cdef Block* allocate(self, size_t size) except NULL:
        cdef Block* block = NULL
        if self.is_routine():
            block = self.heap.take(self.lane_for(round_up(size), False), round_up(size))
        if block == NULL:
            return self.allocate_slowly(size)
        count_allocation(self, self.heap.engine.steps)
        return noted(self, block)

    cdef Block* allocate_with_care(self, size_t size) except NULL:
        cdef list graphs = []
        cdef ThreadState thread
        cdef StreamState stream
        if self.is_pinned:
            # A capture that began before any pool's first use has not been noted.
            thread = self.streams.thread()
            stream = self.streams.current(thread, self.stream_device())
            if not stream.in_capture and is_capturing(self.streams, stream):
                self.streams.note_capture(thread, stream)
            if self.guards is not None and self.is_active(stream.device):
                self.active_devices.add(stream.device)  # so that its drop need not ask
        if self.streams.capturing:
            graphs = self.graphs_begun_by(self.streams.thread())
        return self.allocate_from(self.lane_for(round_up(size), True), size, graphs)

    cdef Block* allocate_staging(self, size_t size) except NULL:
        return self.allocate_from(self.lane_of_class(STAGING, True), size, [])

    cdef int free(self, Block* block) except -1:
        forget(self, block)
        if block.marked or not self.is_routine():
            return self.free_with_care(block, False, None)
        self.heap.retire(block)
        self.heap.put_back(block)
        return 0

    cdef bint free_raw(self, uintptr_t address, bint from_numpy) except -1:
        cdef Block* block = self.pop_raw(address, from_numpy)
        if block == NULL:
            return False
        # CuPy uploads from temporaries of its own, which are safe only when pageable.
        if from_numpy and self.is_pinned:
            self.free_after_stream(block)
        else:
            give_up(self, block)
        return True

    cdef int free_after_stream(self, Block* block) except -1:
        try:
            self.marks.setdefault(block.address, [])
            block.marked = True
        finally:
            give_up(self, block)
        return 0

    cdef list other_users(self, ThreadState thread, StreamState stream, Block* block):
        """Only a marked block waits for the stream that is current at its drop.

        So does a guarded pinned one. Its poison comes from the host, whereas the program's
        next use of it may have been a copy, which the stream would have kept in order.
        """
        cdef bint waits = block.marked
        cdef bint recorded = waits and stream in self.marks[block.address]
        cdef list users = DeviceCore.other_users(self, thread, stream, block)
        if self.guards is not None and stream.device in self.active_devices:
            return users
        if not (recorded or waits and self.is_active(stream.device)):
            users.remove(stream)
        return users

    cdef bint is_active(self, int device) except -1:
        """An event on a device that the process never used would make a context there."""
        if self.streams.device_count > 1 and device not in self.active_devices:
            self.active_devices.update(self.streams.driver.active_devices())
            return device in self.active_devices
        return True
