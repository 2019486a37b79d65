from collections.abc import Callable
from typing import final

from cupy_pools._native.heap import Heap
from cupy_pools._native.sites import Sites
from cupy_pools._native.tallies import Tallies, Tally

@final
class Ledger:
    tallies: Tallies
    sites: Sites
    raw_bytes: int
    raw_blocks: int
    def __new__(
        cls,
        tallies: Tallies,
        report_raw: Callable[[int, int, list[tuple[str, int, int, int]]], None] | None,
    ) -> Ledger: ...
    def survivors(self, heap: Heap, tally: Tally) -> list[tuple[int, int, int, str, int]]: ...
