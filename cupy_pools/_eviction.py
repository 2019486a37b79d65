"""Releasing idle segments unasked: under pressure, and to honour `max_idle`."""

from cupy_pools._company import Company
from cupy_pools._native.pool import DevicePool
from cupy_pools._native.segments import Segment, survey
from cupy_pools._options import MaxIdle
from cupy_pools._policy import IDLE_ALLOWANCE, Outlook, Policy
from cupy_pools._sizes import Size
from cupy_pools._sources import Source

_ALLOCATIONS_PER_REVIEW = 4096
_SHORT_LIST = 128


class Eviction:
    def __init__(
        self, source: Source, policy: Policy, max_idle: MaxIdle, company: Company
    ) -> None:
        self._source = source
        self._policy = policy
        self._company = company
        self._is_auto = max_idle == "auto"
        self._cap = max_idle.resolve(source.capacity) if isinstance(max_idle, Size) else None

    def make_room(self, pool: DevicePool, size: int, outlook: Outlook) -> None:
        """Release enough for a segment that the limit or the card would refuse."""
        on_card = size + outlook.headroom - outlook.driver_free
        self._evict(pool, survey(pool.heap), max(size - pool.heap.room(), on_card))
        if self._cap is not None:
            self._enforce_cap(pool, self._cap, least_age=0)

    def keep_within_max_idle(self, pool: DevicePool, size: int, outlook: Outlook) -> None:
        """Release what would be too much beside a new segment of this size."""
        if self._cap is not None:
            self._enforce_cap(pool, self._cap, least_age=0)
        elif self._is_auto and _excess(pool, size, outlook) > 0 and self.is_alone(pool):
            if pool.holds.waiting_bytes:
                pool.share()
            # A reserve is a size that the user chose, and it is not taken a second time.
            idle = [segment for segment in survey(pool.heap) if not segment.is_reserve]
            self._evict(pool, idle, _excess(pool, size, outlook))

    def room_without_releasing(self, pool: DevicePool, outlook: Outlook) -> int | None:
        """Return how much can be added before anything must go. None under a cap."""
        if self._cap is not None:
            return None
        if self._is_auto and self.is_alone(pool):
            return max(min(outlook.room, -_excess(pool, 0, outlook)), 0)
        return outlook.room

    def review(self, pool: DevicePool) -> None:
        """Apply the cap to a job that no longer misses, sparing what it goes on using."""
        if self._cap is not None:
            self._enforce_cap(pool, self._cap, least_age=1)

    def is_alone(self, pool: DevicePool) -> bool:
        pool.is_capturing()
        if self._company.is_alone() and self._source.has_other_devices():
            self._company.is_crowded = True
        return self._company.is_alone()

    def _enforce_cap(self, pool: DevicePool, cap: int, least_age: int) -> None:
        pool.next_review = pool.allocations + _ALLOCATIONS_PER_REVIEW
        if pool.free_bytes() > cap and not pool.is_capturing():
            idle = [seg for seg in survey(pool.heap) if seg.idle_surveys >= least_age]
            self._evict(pool, idle, pool.free_bytes() - cap)

    def _evict(self, pool: DevicePool, idle: list[Segment], wanted: int) -> None:
        if wanted <= 0:
            return
        idle.sort(key=lambda segment: (segment.is_reserve, -segment.idle_surveys, segment.size))
        # A share of a long list goes at once, or each miss would sort all of it again.
        batch = idle[: max(len(idle) - _SHORT_LIST, 0) // 8]
        wanted = max(wanted, sum(segment.size for segment in batch))
        chosen, total = [], 0
        for segment in idle:
            if total >= wanted:
                break
            chosen.append(segment)
            total += segment.size
        # The last one chosen may be large enough to spare some before it.
        chosen.sort(key=lambda segment: -segment.size)
        self._policy.note_eviction(pool.evict(chosen, wanted))


def _excess(pool: DevicePool, size: int, outlook: Outlook) -> int:
    reserved = pool.heap.reserved_bytes - pool.heap.reserve_bytes + size
    over_peak = reserved - (2 * outlook.peak + IDLE_ALLOWANCE) + 1
    return max(over_peak, size + outlook.headroom - outlook.driver_free)
