from collections.abc import Sequence
from typing import final

RANGES: int
PIECE: int
BATCH_BYTES: int

@final
class Cells:
    def __new__(cls, address: int, count: int) -> Cells: ...
    def pack(self, ranges: Sequence[tuple[int, int, int, object]]) -> tuple[int, bytes]: ...
    def poll(self) -> int: ...
