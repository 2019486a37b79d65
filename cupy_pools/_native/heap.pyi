from typing import final

SMALL_TIER: int
LARGE_TIER: int
RESERVE_TIER: int
LARGE_REQUEST: int

@final
class Heap:
    limit: int
    calls_in_flight: set[tuple[object, int]]
    reserved_bytes: int
    small_segment_bytes: int
    live_bytes: int
    driver_allocations: int
    driver_releases: int
    def room(self) -> int: ...
