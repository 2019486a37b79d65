"""How much memory may be put at risk of stranding, and what segment a miss should add.

`plan` touches no heap: numbers in, numbers out.

Note [Stranding]
A segment cannot go back to the driver while one piece of it lives, and nothing tells which
pieces will live long. So a large block normally has a SINGLE segment to itself. Using a
cached segment that is somewhat too large leaves slack, and cutting one up for several
blocks makes it SPLIT. Both save driver calls, and both draw on one budget, which bounds
what any later request can find stranded. Only Note [Trusted sizes] goes beyond it.
"""

import collections
from dataclasses import dataclass

from cupy_pools._base.sizes import MIB, round_up
from cupy_pools._native.heap.heap import (
    LARGE_REQUEST,
    RESERVE_TIER,
    SINGLE_TIER,
    SMALL_TIER,
    SPLIT_RATIO,
    SPLIT_TIER,
)

ALIGNMENT = 512
IDLE_ALLOWANCE = 256 * MIB  # what "auto" permits beyond twice the live peak

# The stranding budget.
_BUDGET_DIVISOR = 32  # of the capacity
_BUDGET_DIVISOR_BEFORE_ARENA = 128  # which can use all that is not stranded
_TRADED_DIVISOR = 16  # of the peak; each trade also waits for the device

# Left free for libraries, and for kernels that are not loaded yet.
_HEADROOM_DIVISOR = 32
_LARGEST_HEADROOM = 512 * MIB

# Segments for small blocks grow by half, but one small array must not pin much.
_FIRST_SMALL_SEGMENT = 2 * MIB
_LARGEST_SMALL_SEGMENT = 64 * MIB
_SMALL_SEGMENTS_PER_CARD = 512
_SMALL_SEGMENTS_UNDER_LIMIT = 32

_LARGEST_GRANULE = 2 * MIB  # the rest of a larger page is worth giving to other blocks
_GROWTH_DIVISOR = 8  # an array that grows by less than this share gets as much to spare
_OUTGROWN_SIZES = 2  # how many slightly smaller misses show that an array grows
_SIZES_REMEMBERED = 32
_MISSES_REMEMBERED = 1 << 16
_NEW_PEAK_DIVISOR = 32  # a peak higher by this share begins another phase of the job


@dataclass(frozen=True)
class Room:
    """The state of memory at one cache miss."""

    peak: int  # of live bytes, with this request
    live: int
    reserved: int
    driver_free: int
    under_limit: int  # what the limit still allows
    has_limit: bool = False
    free: int = 0
    small_bytes: int = 0  # in segments for small blocks
    spent_budget: int = 0
    granule: int = 1  # to which the source rounds this request
    bounds_idle: bool = True  # whether `max_idle` is "auto"
    has_arena: bool = False  # to turn to, so that speed need not be bought with stranding
    has_guards: bool = False  # which make a block of whole pages take one more
    least_segment: int = 0  # what the source takes from the card, however little is asked
    allocations: int = 0  # so far
    releases: int = 0  # of segments, asked for or not

    @property
    def obtainable(self) -> int:
        return min(self.under_limit, self.driver_free)

    @property
    def capacity(self) -> int:
        return self.reserved + self.obtainable


@dataclass(frozen=True)
class Plan:
    """The segment to add, and the budget that cache hits keep to until the next miss."""

    segment_size: int
    tier: int
    granule: int
    stranding_budget: int


class MissHistory:
    """What earlier misses say about the job.

    Attributes:
        is_looping: A miss has come back after a release, since the peak last rose.
        recent_sizes: The latest large requests that needed a segment.
        steady_peak: The peak when the present phase of the job began.
    """

    def __init__(self) -> None:
        self.is_looping = False
        self.recent_sizes: collections.deque[int] = collections.deque(maxlen=_SIZES_REMEMBERED)
        self.evicted = 0  # bytes released unasked, ever
        self.steady_peak = 0
        self._at_steady_peak = (0, 0)  # the counts of allocations and of releases
        self._misses: dict[tuple[int, int], int] = {}  # the bytes evicted before the first

    def is_steady(self, room: Room, least_releases: int) -> bool:
        """Whether the peak has held for half of the job so far, and through these releases."""
        allocations, releases = self._at_steady_peak
        return (
            room.allocations >= 2 * allocations and room.releases >= releases + least_releases
        )

    def note_eviction(self, nbytes: int) -> None:
        self.evicted += nbytes

    def note_miss(self, size: int, room: Room) -> None:
        if room.peak > self.steady_peak + self.steady_peak // _NEW_PEAK_DIVISOR:
            self.steady_peak = room.peak
            self._at_steady_peak = room.allocations, room.releases
            self.is_looping = False
        if size < LARGE_REQUEST or not room.has_arena:
            return
        # The same miss with the same memory live means a loop that leaves no survivors,
        # and that our own releases keep from settling.
        if len(self._misses) >= _MISSES_REMEMBERED:
            self._misses.clear()
        moment = (size, room.live // MIB)
        self.is_looping |= self._misses.setdefault(moment, self.evicted) != self.evicted


def plan(size: int, room: Room, history: MissHistory) -> Plan:
    budget = _budget(room, _BUDGET_DIVISOR_BEFORE_ARENA if room.has_arena else _BUDGET_DIVISOR)
    granule = max(room.granule, ALIGNMENT) if room.granule <= _LARGEST_GRANULE else ALIGNMENT
    if room.granule > _LARGEST_GRANULE:
        segment_size, tier = round_up(size, room.granule), RESERVE_TIER
    elif size < LARGE_REQUEST:
        segment_size, tier = round_up(max(size, _small_step(room)), granule), SMALL_TIER
    elif _needs_packing(size, room, history, budget):
        segment_size, tier = _pack(size, granule, budget), SPLIT_TIER
    else:
        padded = round_up(size + size // _GROWTH_DIVISOR, granule)
        is_affordable = padded - size <= budget - min(room.spent_budget, budget)
        pads = is_affordable and _is_growing(size, room, history)
        segment_size, tier = padded if pads else round_up(size, granule), SINGLE_TIER
    return Plan(segment_size, tier, granule, budget)


def headroom_of(room: Room) -> int:
    return min(room.capacity // _HEADROOM_DIVISOR, _LARGEST_HEADROOM)


def strands_too_much(spent_budget: int, capacity: int) -> bool:
    """Rounding goes on beyond the budget: many blocks of 2.25 MiB would each take 4."""
    return spent_budget > 2 * (capacity // _BUDGET_DIVISOR_BEFORE_ARENA)


def has_traded_enough(peak: int, history: MissHistory) -> bool:
    """Whether releasing segments for others has cost about what building an arena would."""
    return history.evicted * _TRADED_DIVISOR >= max(peak, 1)


def needs_arena(room: Room, history: MissHistory) -> bool:
    """Whether trading would go on, unless more were put at risk than an arena can bear."""
    if room.capacity < 2 * room.peak + IDLE_ALLOWANCE:  # so it is not only for `max_idle`
        return True
    bearable = room.capacity // _BUDGET_DIVISOR_BEFORE_ARENA
    churns = history.evicted >= room.peak
    return history.is_looping or (churns and _budget(room, _BUDGET_DIVISOR) > bearable)


def _budget(room: Room, divisor: int) -> int:
    budget = room.capacity // divisor
    return min(budget, room.peak + IDLE_ALLOWANCE // 2) if room.bounds_idle else budget


def _needs_packing(size: int, room: Room, history: MissHistory, budget: int) -> bool:
    """Whether rounding costs too much where CuPy's pool would have a freed block to cut."""
    return (
        not room.has_arena
        and room.spent_budget > budget
        and (-size % room.granule) * _BUDGET_DIVISOR > size
        and 2 * size <= budget
        and size in history.recent_sizes
        and (room.live + size < room.peak or room.has_guards)
    )


def _pack(size: int, granule: int, budget: int) -> int:
    """Return the segment for a few such blocks that leaves the least beside each."""
    counts = range(1, min(SPLIT_RATIO, budget // size) + 1)
    count = min(counts, key=lambda count: -count * size % granule / count)
    return round_up(count * size, granule)


def _is_growing(size: int, room: Room, history: MissHistory) -> bool:
    near = size - size // _GROWTH_DIVISOR
    outgrown = sum(near <= earlier < size for earlier in set(history.recent_sizes))
    return outgrown >= _OUTGROWN_SIZES and room.free >= near


def _small_step(room: Room) -> int:
    step = min(
        round_up(room.small_bytes // 2 + 1, _FIRST_SMALL_SEGMENT),
        round_up(room.capacity // _SMALL_SEGMENTS_PER_CARD + 1, _FIRST_SMALL_SEGMENT),
        _LARGEST_SMALL_SEGMENT,
        room.under_limit // _SMALL_SEGMENTS_UNDER_LIMIT // ALIGNMENT * ALIGNMENT,
    )
    if room.least_segment and room.has_limit:
        # Each part of a page costs a whole one, so such steps must be few.
        whole = step // room.least_segment * room.least_segment
        return whole or max(step, min(room.small_bytes, room.least_segment))
    return step
