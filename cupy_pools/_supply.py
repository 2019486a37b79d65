"""The slow path: how far to grow on a cache miss, and what to try when memory runs out.

It takes no lock. Other threads and finalizers may use the pool between any two steps.
"""

import gc
import threading
import time

from cupy_pools._native.counters import read_counters
from cupy_pools._native.heap import LARGE_REQUEST, LARGE_TIER, RESERVE_TIER, SMALL_TIER, Heap
from cupy_pools._native.pool import DevicePool
from cupy_pools._native.request import Request
from cupy_pools._sizes import MIB, Size, format_size, round_up
from cupy_pools._sources import Source

_ALIGNMENT = 512
_FIRST_SMALL_SEGMENT = 2 * MIB
_LARGEST_SMALL_SEGMENT = 64 * MIB
_ROOM_PER_SMALL_SEGMENT = 32
_ROUNDS_AGAINST_OTHER_THREADS = 64
_PATIENCE_WITH_THREADS = 10.0  # seconds
_PATIENCE_WITH_GRAPHS = 0.02  # CUDA reports a graph's end some 0.4 ms late
_NAP = 0.0002


class Supply:
    def __init__(self, source: Source, reserve: Size, growth: Size) -> None:
        self.source = source
        self._reserve = round_up(reserve.resolve(source.capacity), _ALIGNMENT)
        self._growth = round_up(growth.resolve(source.capacity), _ALIGNMENT)

    def fill(self, pool: DevicePool, request: Request) -> None:
        """Serve the request or raise."""
        pool.poll()
        if request.take():
            return
        if 0 < pool.heap.limit < request.size:
            raise self._out_of_memory(pool, request)
        if self._take_reserve(pool.heap, request) or self._grow(pool.heap, request):
            return
        if self._reclaim(pool, request):
            return
        gc.collect()
        if not (self._contend(pool, request) or self._outwait_graphs(pool, request)):
            raise self._out_of_memory(pool, request)

    def _take_reserve(self, heap: Heap, request: Request) -> bool:
        if not self._reserve or request.keeps_remainder:
            return False
        reserve, self._reserve = self._reserve, 0  # so that only one thread takes it
        try:
            size = min(reserve, _aligned_room(heap))
            return size > 0 and request.grow(size, RESERVE_TIER)
        except BaseException:
            self._reserve = reserve
            raise

    def _grow(self, heap: Heap, request: Request) -> bool:
        tier = SMALL_TIER if request.size < LARGE_REQUEST else LARGE_TIER
        if self._growth:
            step, step_tier = min(self._growth, _aligned_room(heap)), RESERVE_TIER
        else:
            step, step_tier = (_small_step(heap) if tier == SMALL_TIER else 0), tier
        worthwhile = step > request.size and not request.keeps_remainder
        if worthwhile and request.grow(step, step_tier):
            return True
        return request.grow(request.size, tier)

    def _reclaim(self, pool: DevicePool, request: Request) -> bool:
        pool.poll()
        pool.share()
        # A reserve is there to be split. Other idle segments go back to the driver
        # first, since a segment of the right size strands nothing.
        if request.take_from_tier(RESERVE_TIER):
            return True
        pool.release()
        self.source.flush_other_caches()
        return (
            request.take()
            or self._grow(pool.heap, request)
            # CuPy's pool would cut any hole that is left, so failing is not an option.
            or request.take_from_tier(LARGE_TIER)
            or request.take_from_tier(SMALL_TIER)
        )

    def _contend(self, pool: DevicePool, request: Request) -> bool:
        """Reclaim again for as long as other threads may have taken what we made free."""
        heap = pool.heap
        deadline = time.monotonic() + _PATIENCE_WITH_THREADS
        for _ in range(_ROUNDS_AGAINST_OTHER_THREADS):
            before = _activity(heap)
            if self._reclaim(pool, request):
                return True
            if 0 < heap.limit < heap.live_bytes + request.size:
                break
            _outwait_driver_calls(heap, deadline)
            if _activity(heap) == before:
                break
        return False

    def _outwait_graphs(self, pool: DevicePool, request: Request) -> bool:
        held = pool.holds.graph_bytes()
        deadline = time.monotonic() + _PATIENCE_WITH_GRAPHS
        while held and time.monotonic() < deadline:
            time.sleep(_NAP)
            pool.holds.reap_graphs()
            held, held_before = pool.holds.graph_bytes(), held
            if held < held_before and self._reclaim(pool, request):
                return True
        return False

    def _out_of_memory(self, pool: DevicePool, request: Request) -> Exception:
        counters = read_counters(pool)
        limit, graph_bytes = pool.heap.limit, pool.holds.graph_bytes()
        figures = {
            "requested": request.size,
            "live": counters["live_bytes"],
            "cached": counters["free_bytes"],
            "largest free": counters["largest_free_bytes"],
        }
        details = ", ".join(f"{name} {format_size(size)}" for name, size in figures.items())
        details += f", limit {format_size(limit) if limit else 'none'}."
        if graph_bytes:
            details += f"\nCUDA graphs hold {format_size(graph_bytes)} more."
            if pool.heap.live_bytes + request.size <= (limit or self.source.capacity()):
                details += (
                    " Drop the graphs that you no longer launch, or pass "
                    "protect_graphs=False to let graphs share memory as on CuPy's pool."
                )
        return self.source.out_of_memory(request.size, pool.heap.reserved_bytes, limit, details)


def _aligned_room(heap: Heap) -> int:
    return heap.room() // _ALIGNMENT * _ALIGNMENT


def _small_step(heap: Heap) -> int:
    """Grow by half each time, but never let one small array pin much of what is left."""
    step = round_up(heap.small_segment_bytes // 2 + 1, _FIRST_SMALL_SEGMENT)
    affordable = heap.room() // _ROOM_PER_SMALL_SEGMENT // _ALIGNMENT * _ALIGNMENT
    return min(step, _LARGEST_SMALL_SEGMENT, affordable)


def _activity(heap: Heap) -> tuple[int, int, int]:
    return heap.driver_allocations, heap.driver_releases, heap.live_bytes


def _outwait_driver_calls(heap: Heap, deadline: float) -> None:
    """Wait for the segments that other threads are acquiring or releasing right now."""
    calls = list(heap.calls_in_flight)
    if any(thread == threading.get_ident() for _, thread in calls):
        return  # a finalizer or hook is allocating in the middle of our own call
    while not heap.calls_in_flight.isdisjoint(calls) and time.monotonic() < deadline:
        time.sleep(_NAP)
