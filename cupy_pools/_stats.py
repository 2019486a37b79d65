"""A pool's counters for one device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Exact counts at one moment. Reserved is live + free + slack + waiting + graph."""

    device: int | None = None
    limit_bytes: int = 0
    reserved_bytes: int = 0
    peak_reserved_bytes: int = 0
    live_bytes: int = 0
    peak_live_bytes: int = 0
    free_bytes: int = 0
    slack_bytes: int = 0
    waiting_bytes: int = 0
    graph_bytes: int = 0
    largest_free_bytes: int = 0
    live_blocks: int = 0
    free_blocks: int = 0
    segments: int = 0
    allocations: int = 0
    cache_hits: int = 0
    driver_allocations: int = 0
    driver_releases: int = 0
    events: int = 0
    barriers: int = 0
    mean_free_list_length: float = 0.0
    mean_search_steps: float = 0.0
    slabs: int = 0
    slab_bytes: int = 0
    slab_used_bytes: int = 0

    @property
    def cache_hit_rate(self) -> float:
        return self.cache_hits / self.allocations if self.allocations else 0.0
