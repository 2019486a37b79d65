from typing import final

@final
class Tally:
    live_blocks: int
    peak_bytes: int
    allocations: int

@final
class Tallies:
    keeps_sites: bool
    clock: int
    def __new__(cls, keeps_sites: bool) -> Tallies: ...
    def open(self, name: str, wants_sites: bool) -> Tally: ...
    def close(self, tally: Tally) -> None: ...
    def totals(self) -> list[tuple[str | None, int, int, int]]: ...
