"""A cache miss, from top to bottom: what is tried, and in what order, until memory runs out.

It takes no lock. Other threads and finalizers may use the pool between any two steps.
"""

import gc
import threading
import time
from collections.abc import Callable, Iterable
from typing import cast

from cupy_pools._backings.host import Host
from cupy_pools._backings.interface import Backing, Settings
from cupy_pools._backings.split_policy import ALIGNMENT
from cupy_pools._base.sizes import LARGEST_SIZE, MIB, round_up
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.core.host import HostCore
from cupy_pools._native.heap.heap import LARGE_REQUEST, SINGLE_TIER, SPLIT_TIER, Heap
from cupy_pools._native.heap.request import Request
from cupy_pools._native.heap.temporaries import allow_idle_memory, takes_common_memory_only
from cupy_pools._pools.driver_time import DriverTime
from cupy_pools._pools.error_text import Shortage
from cupy_pools._pools.holders import Holders

_ROUNDS_AGAINST_OTHER_THREADS = 64
_PATIENCE_WITH_THREADS = 10.0  # seconds
_PATIENCE_WITH_GRAPHS = 0.02  # CUDA reports a graph's end some 0.4 ms late
_NAP = 0.0002

# An unasked barrier stalls every stream, so it must be rare: it has to bring back this much,
# as much as the job has ever had live, and enough for several requests like the present one.
_LEAST_FOR_A_BARRIER = 256 * MIB
_REQUESTS_PER_BARRIER = 8


class Miss:
    """What a core calls when its cache has no block. It serves the request, or raises."""

    def __init__(
        self,
        backing: Backing,
        settings: Settings,
        callbacks: list[Callable[[], object]],
        make_error: Callable[[DeviceCore, int, str], Exception],
        driver_time: DriverTime,
        holders: Holders,
    ) -> None:
        self._backing = backing
        self._settings = settings
        self._callbacks = callbacks
        self._make_error = make_error
        self._driver_time = driver_time
        self._holders = holders
        self._threads_in_callback: set[int] = set()

    def __call__(self, core: DeviceCore, request: Request) -> None:
        for step in self._steps():
            if step(core, request):
                self._driver_time.note_miss(core, request.size)
                return
        raise self._out_of_memory(core, request)

    def _steps(self) -> Iterable[Callable[[DeviceCore, Request], bool]]:
        host = self._backing.overflow if self._settings.overflow else None
        steps = (
            host.place_early if host else None,
            self._retry_the_cache,
            self._refuse_more_than_the_limit,
            self._bound_waiting_memory,
            self._serve_among_graphs,
            host.reuse if host else None,
            self._backing.serve,
            self._backing.serve_at_any_cost,
            host.reuse_at_any_cost if host else None,
            self._collect_garbage,
            self._outwait_graphs,
            self._empty_other_caches,
            self._call_back,
            host.grow if host else None,
        )
        return filter(None, steps)

    def _retry_the_cache(self, core: DeviceCore, request: Request) -> bool:
        core.poll()
        return request.take()

    def _refuse_more_than_the_limit(self, core: DeviceCore, request: Request) -> bool:
        heap = core.heap
        if heap.limit and round_up(heap.limit + heap.host_limit, ALIGNMENT) < request.size:
            raise self._out_of_memory(core, request)
        return False

    def _bound_waiting_memory(self, core: DeviceCore, request: Request) -> bool:
        """Wait for the device rather than grow, once much memory waits for nothing else."""
        guard = self._settings.guard
        if self._settings.max_idle is None or not guard.may_wait_rarely():
            return False
        least = max(
            _LEAST_FOR_A_BARRIER,
            core.highest_live_bytes(),
            _REQUESTS_PER_BARRIER * request.size,
        )
        if core.heap.reserved_bytes < least or core.bytes_behind_barrier() < least:
            return False
        return core.may_wait_rarely() and core.share() and request.take()

    def _serve_among_graphs(self, core: DeviceCore, request: Request) -> bool:
        """Keep the graphs' common memory small. See Note [Shared temporaries]."""
        if not takes_common_memory_only(request):
            return False
        # All of it is held anyway, so cutting it up strands nothing.
        if request.size >= LARGE_REQUEST and (
            request.take_any_hole(SPLIT_TIER) or request.split_idle_segment(LARGEST_SIZE)
        ):
            return True
        # The graphs must not come to hold a whole reserve.
        if not (self._settings.reserve or self._settings.growth):
            if self._double_for_graphs(core, request) or self._backing.serve(core, request):
                return True
            if self._backing.release(core, 0, None) and self._backing.serve(core, request):
                return True
        allow_idle_memory(request)
        return request.take()

    def _double_for_graphs(self, core: DeviceCore, request: Request) -> bool:
        """Segments that graphs outgrow stay held, so there must be few sizes of them."""
        is_outgrown = LARGE_REQUEST <= request.size <= core.parked.graph_bytes()
        if not is_outgrown or core.heap.uses_arena or request.keeps_remainder:
            return False
        source, size = self._backing.source, 2 * request.size
        room = min(core.heap.room(), source.free_memory())
        return size <= room // 4 and request.grow(source.acquire, size, SINGLE_TIER)

    def _collect_garbage(self, core: DeviceCore, request: Request) -> bool:
        gc.collect()
        return self._contend(core, request)

    def _outwait_graphs(self, core: DeviceCore, request: Request) -> bool:
        held = core.parked.graph_bytes()
        deadline = time.monotonic() + _PATIENCE_WITH_GRAPHS
        while held and time.monotonic() < deadline:
            time.sleep(_NAP)
            core.parked.reap_graphs()
            held, held_before = core.parked.graph_bytes(), held
            if held < held_before and self._backing.serve_at_any_cost(core, request):
                return True
        return False

    def _empty_other_caches(self, core: DeviceCore, request: Request) -> bool:
        return self._holders.give_way(core, lambda: self._contend(core, request))

    def _call_back(self, core: DeviceCore, request: Request) -> bool:
        thread = threading.get_ident()
        if thread in self._threads_in_callback:
            return False  # the callback itself has run out of memory
        try:
            self._threads_in_callback.add(thread)
            for callback in list(self._callbacks):
                callback()
                if self._contend(core, request):
                    return True
        finally:
            self._threads_in_callback.discard(thread)
        return False

    def _contend(self, core: DeviceCore, request: Request) -> bool:
        """Try again for as long as other threads may have taken what we made free."""
        heap = core.heap
        deadline = time.monotonic() + _PATIENCE_WITH_THREADS
        for _ in range(_ROUNDS_AGAINST_OTHER_THREADS):
            before = _activity(heap)
            if self._backing.serve_at_any_cost(core, request):
                return True
            if 0 < heap.limit < heap.live_bytes + request.size:
                break
            _outwait_driver_calls(heap, deadline)
            if _activity(heap) == before:
                break
        return False

    def _out_of_memory(self, core: DeviceCore, request: Request) -> Exception:
        shortage = Shortage.measure(core, self._backing, request)
        details = shortage.explain(self._backing.source.free_label, self._holders.find(core))
        return self._make_error(core, request.size, details)


class PinnedMiss(Miss):
    def __call__(self, core: DeviceCore, request: Request) -> None:
        """A transfer can do without staging, which is thus worth no wait and no eviction."""
        if not cast(HostCore, core).is_for_staging(request):
            super().__call__(core, request)
        elif not cast(Host, self._backing).serve_from_spare_room(core, request):
            raise MemoryError("no room is spare for staging")


def _activity(heap: Heap) -> tuple[int, int, int]:
    return heap.driver_allocations, heap.driver_releases, heap.live_bytes


def _outwait_driver_calls(heap: Heap, deadline: float) -> None:
    """Wait for the segments that other threads are acquiring or releasing right now."""
    calls = list(heap.calls_in_flight)
    if any(thread == threading.get_ident() for _, thread in calls):
        return  # a finalizer or hook is allocating in the middle of our own call
    while not heap.calls_in_flight.isdisjoint(calls) and time.monotonic() < deadline:
        time.sleep(_NAP)
