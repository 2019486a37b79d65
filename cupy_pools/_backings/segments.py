"""The backing of whole segments: `backing="malloc"`, and `allocator=`."""

from typing import Any

from cupy_pools._backings.eviction import Eviction
from cupy_pools._backings.interface import PageList, Settings, Source, Status
from cupy_pools._backings.page_policy import usual_page
from cupy_pools._backings.split_policy import (
    ALIGNMENT,
    MissHistory,
    Plan,
    Room,
    headroom_of,
    plan,
)
from cupy_pools._backings.trust import Trust, headroom_to_leave
from cupy_pools._base.sizes import LARGEST_SIZE, round_up
from cupy_pools._native.arena.trimming import bytes_if_made_of_pages
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.core.releasing import release_idle
from cupy_pools._native.heap.heap import (
    LARGE_REQUEST,
    RESERVE_TIER,
    SINGLE_TIER,
    SMALL_TIER,
    SPLIT_RATIO,
    SPLIT_TIER,
    Heap,
)
from cupy_pools._native.heap.request import Request
from cupy_pools._native.heap.segments import idle_bytes


class Segments:
    """Implements `Backing`.

    Attributes:
        has_arena: Whether the pool could turn to an arena, and so should strand little.
    """

    overflow = None
    has_arena = False
    capacity_seen = 0
    fixed_status = Status("malloc", "segments")
    _least_segment = 0

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source = source
        self._reserve = round_up(settings.reserve.resolve(source.capacity), ALIGNMENT)
        self._growth = round_up(settings.growth.resolve(source.capacity), ALIGNMENT)
        self._bounds_idle = settings.max_idle == "auto"
        self.history = MissHistory()
        self.eviction = Eviction(source, self.history, settings)
        self._trust = Trust()

    def open(self, core: DeviceCore) -> None:
        """A new core is ready for segments."""

    def serve(self, core: DeviceCore, request: Request) -> bool:
        if self.take_reserve(core.heap, request):
            return True
        room, chosen = self._plan(core, request.size)
        return self._reuse(request) or self._add_segment(core, request, room, chosen)

    def serve_at_any_cost(self, core: DeviceCore, request: Request) -> bool:
        self.source.return_finished_blocks()
        core.poll()
        core.share()
        # A reserve is there to be split. Other idle segments go back to the driver
        # first, since a segment of the right size strands nothing.
        if request.take_any_hole(RESERVE_TIER):
            return True
        self.history.note_eviction(release_idle(core, 0, None))
        self.source.flush_other_caches()
        if request.take():
            return True
        size, tier = self._choose_segment(core.heap, request, self._plan(core, request.size)[1])
        return self._grow(core.heap, request, size, tier) or self.cut_any_hole(core, request)

    def release(self, core: DeviceCore, keep: int, stream: Any) -> int:
        released = release_idle(core, keep, stream)
        if released or not keep:
            core.heap.log_flush()
        return released

    def review(self, core: DeviceCore) -> None:
        self.eviction.review(core)

    def status(self) -> Status:
        return self.fixed_status

    def counters(self) -> dict[str, int]:
        return {}

    def idle_bytes(self, core: DeviceCore) -> int:
        return idle_bytes(core.heap)

    def pages_to_export(self, address: int, size: int) -> PageList:
        return []

    def would_fit_in_pages(self, core: DeviceCore, nbytes: int) -> bool:
        page = usual_page(core.heap.reserved_bytes)
        stranded = bytes_if_made_of_pages(core.heap, page) if self.source.is_idle else 0
        if not stranded:
            return False
        try:
            memory = core.streams.driver.virtual_memory(core.device)
        except RuntimeError:  # mere advice must not replace the error that callers catch
            return False
        room = min(core.heap.room(), self.source.free_memory())
        return memory is not None and round_up(nbytes, memory.granularity) <= stranded + room

    def take_reserve(self, heap: Heap, request: Request) -> bool:
        if not self._reserve or request.keeps_remainder:
            return False
        reserve, self._reserve = self._reserve, 0  # so that only one thread takes it
        try:
            size = self._step_of(reserve, heap)
            return size > 0 and self._acquire(request, size, RESERVE_TIER)
        except BaseException:
            self._reserve = reserve
            raise

    def _step_of(self, size: int, heap: Heap) -> int:
        """Fit the size of a reserve or of a growth step to the pages and to the limit."""
        granule = max(self.source.granularity(size, True), self._least_segment, ALIGNMENT)
        fitted = min(round_up(size, granule), heap.room() // granule * granule)
        return fitted or min(size, heap.room() // ALIGNMENT * ALIGNMENT)

    def growth_step(self, heap: Heap) -> int:
        return self._step_of(self._growth, heap) if self._growth else 0

    def measure(self, core: DeviceCore, size: int) -> Room:
        driver_free = self.source.free_memory()
        heap = core.heap
        return Room(
            peak=max(core.highest_live_bytes(), heap.live_bytes + size),
            live=heap.live_bytes,
            reserved=heap.reserved_bytes,
            driver_free=driver_free,
            under_limit=heap.room(),
            has_limit=bool(heap.limit),
            free=core.free_bytes(),
            small_bytes=heap.small_bytes,
            spent_budget=heap.spent_budget(),
            granule=self.source.granularity(size, bool(heap.limit)),
            bounds_idle=self._bounds_idle,
            has_arena=self.has_arena,
            has_guards=core.guards is not None,
            least_segment=self._least_segment,
            allocations=core.allocations,
            releases=heap.driver_releases,
        )

    def _plan(self, core: DeviceCore, size: int) -> tuple[Room, Plan]:
        heap, room = core.heap, self.measure(core, size)
        self.history.note_miss(size, room)
        self.capacity_seen = room.capacity
        chosen = plan(size, room, self.history)
        heap.stranding_budget = chosen.stranding_budget
        return room, chosen

    def _reuse(self, request: Request) -> bool:
        # Nothing is released during a capture, and its graph holds whatever it adds.
        must_split = request.is_captured and request.size >= LARGE_REQUEST
        return request.take() or (
            must_split and request.split_idle_segment(request.size * SPLIT_RATIO)
        )

    def _add_segment(
        self, core: DeviceCore, request: Request, room: Room, chosen: Plan
    ) -> bool:
        heap, eviction = core.heap, self.eviction
        size, tier = self._choose_segment(heap, request, chosen)
        is_short = request.size > room.obtainable
        if is_short:
            core.share()
            # A job that trusts must be looked at, even if barriers alone keep it going.
            if not heap.is_trusting and self._reuse(request):
                return True
        may_trust = tier in (SINGLE_TIER, SPLIT_TIER) and not self.has_arena
        if may_trust:
            heap.start_log()
            if (is_short or room.releases or tier == SPLIT_TIER) and not request.is_captured:
                self._trust.reconsider(core, request, room, self.history)
            if heap.trusts(request.size):  # as it was rehearsed
                size, tier = round_up(request.size, chosen.granule), SINGLE_TIER
        eviction.collect_waiting(core)
        if self._reuse(request) or (tier == SPLIT_TIER and request.split_idle_segment(size)):
            eviction.enforce_cap(core)
            return True
        if not is_short:
            eviction.keep_within_max_idle(core, size, room)
        elif may_trust and heap.is_trusting:
            eviction.release_smallest(core, size + headroom_to_leave(room) - room.obtainable)
        else:
            eviction.make_room(core, size, room, headroom_of(room))
        return request.take() or self._grow(heap, request, size, tier)

    def _choose_segment(self, heap: Heap, request: Request, chosen: Plan) -> tuple[int, int]:
        if (step := self.growth_step(heap)) > request.size:
            return step, RESERVE_TIER
        heap.granule = chosen.granule
        if chosen.tier in (SINGLE_TIER, SPLIT_TIER):
            self.history.recent_sizes.append(request.size)
        return chosen.segment_size, chosen.tier

    def _acquire(self, request: Request, size: int, tier: int) -> bool:
        return request.grow(self.source.acquire, size, tier)

    def _grow(self, heap: Heap, request: Request, size: int, tier: int) -> bool:
        if not request.keeps_remainder and self._acquire(request, size, tier):
            return True
        exact_tier = SMALL_TIER if request.size < LARGE_REQUEST else SINGLE_TIER
        least = min(self._least_segment, heap.room() // ALIGNMENT * ALIGNMENT)
        is_between = exact_tier == SMALL_TIER and request.size < least < size
        if is_between and self._acquire(request, least, SMALL_TIER):
            return True
        is_untried = size != request.size or request.keeps_remainder
        return is_untried and self._acquire(request, request.size, exact_tier)

    def cut_any_hole(self, core: DeviceCore, request: Request) -> bool:
        """CuPy's pool would cut any hole that is left, so failing is not an option."""
        if request.take_any_hole(SMALL_TIER) or request.take_any_hole(SPLIT_TIER):
            return True
        if request.take_any_hole(RESERVE_TIER) or request.split_idle_segment(LARGEST_SIZE):
            return True
        if not request.open_slack():
            return False
        core.share()
        return request.take_any_hole(SPLIT_TIER)
