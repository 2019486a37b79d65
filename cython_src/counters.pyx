"""Reads a pool's counters in one step, so that they agree with each other."""

from .blocks cimport largest_free
from .heap cimport Heap, Lane
from .nodes cimport ALIGNMENT, SLOT_CLASSES
from .pool cimport DevicePool


def read_counters(DevicePool pool not None):
    cdef Heap heap = pool.heap
    cdef size_t largest = largest_free(&heap.shared)
    cdef size_t size_class
    cdef Lane lane
    for lane in heap.lanes.values():
        if lane.graph is None:
            largest = max(largest, largest_free(&lane.arena))
            for size_class in range(SLOT_CLASSES):
                if lane.arena.slabs_with_room[size_class] != NULL:
                    largest = max(largest, (size_class + 1) * ALIGNMENT)
    searches = <double>max(pool.allocations, <size_t>1)
    return {
        "limit_bytes": heap.limit,
        "reserved_bytes": heap.reserved_bytes,
        "peak_reserved_bytes": heap.peak_reserved_bytes,
        "live_bytes": heap.live_bytes,
        "peak_live_bytes": pool.peak_live_bytes,
        "free_bytes": pool.free_bytes(),
        "slack_bytes": heap.engine.slack_bytes,
        "waiting_bytes": pool.holds.waiting_bytes,
        "graph_bytes": pool.holds.graph_bytes(),
        "largest_free_bytes": largest,
        "live_blocks": heap.live_blocks,
        "free_blocks": pool.free_blocks(),
        "segments": len(heap.segments),
        "allocations": pool.allocations,
        "cache_hits": pool.allocations - pool.cache_misses,
        "driver_allocations": heap.driver_allocations,
        "driver_releases": heap.driver_releases,
        "events": pool.holds.events,
        "barriers": pool.holds.barriers,
        "mean_free_list_length": pool.free_blocks_seen / searches,
        "mean_search_steps": pool.search_steps / searches,
        "slabs": heap.engine.slabs,
        "slab_bytes": heap.engine.slab_bytes,
        "slab_used_bytes": heap.engine.slab_taken_bytes,
    }
