"""The backing of host pools: segments, with steps for pinning, NUMA nodes and resizing."""

import time
from typing import cast

from cupy_pools._backings.segments import Segments
from cupy_pools._backings.split_policy import ALIGNMENT, Plan, Room, headroom_of
from cupy_pools._base.sizes import round_up
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.core.host import HostCore
from cupy_pools._native.core.resizing import trim_slack
from cupy_pools._native.heap.heap import RESERVE_TIER, SINGLE_TIER
from cupy_pools._native.heap.request import Request
from cupy_pools._system.memory import topology

_PATIENCE_WITH_EVENTS = 0.0002  # seconds; less than it takes to pin the smallest segment


class Host(Segments):
    def open(self, core: DeviceCore) -> None:
        host = cast(HostCore, core)
        host.fit_capacity, host.plan_remap = self._fit_capacity, self._plan_remap
        host.serve = self.serve

    def serve_at_any_cost(self, core: DeviceCore, request: Request) -> bool:
        trim_slack(cast(HostCore, core))
        return super().serve_at_any_cost(core, request) or cast(HostCore, core).try_other_nodes(
            request, self.cut_any_hole
        )

    def serve_from_spare_room(self, core: DeviceCore, request: Request) -> bool:
        """Release nothing, and leave the program half of what the limit still allows."""
        if self.take_reserve(core.heap, request):
            return True
        granule = self.source.granularity(request.size, bool(core.heap.limit))
        size = round_up(request.size, granule)
        tier = SINGLE_TIER if size == request.size else RESERVE_TIER
        return size <= core.heap.room() // 2 and self._acquire(request, size, tier)

    def would_fit_in_pages(self, core: DeviceCore, nbytes: int) -> bool:
        return False

    def _fit_capacity(self, core: DeviceCore, size: int, capacity: int) -> int:
        """A growing array may hold half of what it leaves over. See Note [Resizing]."""
        obtainable = min(core.heap.room(), self.source.free_memory())
        return _within(size, capacity, obtainable + core.free_bytes())

    def _plan_remap(self, core: DeviceCore, mapped: int, size: int, capacity: int) -> int:
        """Make room for a segment to grow. Return its new size, or 0 if it should not."""
        room = self.measure(core, size - mapped)
        capacity = _within(size, capacity, mapped + room.obtainable + room.free)
        if mapped < topology.transparent_page_size() <= capacity:
            return 0  # it was not mapped for huge pages
        if capacity - mapped > room.obtainable:
            self.eviction.make_room(core, capacity - mapped, room, headroom_of(room))
        else:
            self.eviction.keep_within_max_idle(core, capacity - mapped, room)
        most = mapped + core.heap.room()
        return _within(size, capacity, most) if size <= most else 0

    def _add_segment(
        self, core: DeviceCore, request: Request, room: Room, chosen: Plan
    ) -> bool:
        if self.source.is_pinned and self._avoid_pinning(core, request):
            return True
        return super()._add_segment(core, request, room, chosen)

    def _avoid_pinning(self, core: DeviceCore, request: Request) -> bool:
        """Pinning is slow enough to be worth two more looks, if neither keeps us waiting."""
        # Not `monotonic`, which on Windows can take steps of 16 ms.
        deadline = time.perf_counter() + _PATIENCE_WITH_EVENTS
        while core.parked.waiting_bytes >= request.size and time.perf_counter() < deadline:
            core.poll()
            if request.take():
                return True
        could_serve = min(core.heap.reserve_bytes, core.free_bytes()) >= request.size
        if could_serve and self.eviction.is_alone(core) and core.is_stream_idle():
            core.share()
            return request.take()
        return False


def _within(size: int, capacity: int, most: int) -> int:
    return min(capacity, size + max(most - size, 0) // 2 // ALIGNMENT * ALIGNMENT)
