from collections.abc import Callable, Sequence
from typing import final

RANGES: int
PIECE: int

@final
class Cells:
    def __new__(cls, address: int, count: int) -> Cells: ...
    def submit(
        self, ranges: Sequence[tuple[int, int, int, object]], launch: Callable[[int, int], None]
    ) -> None: ...
    def poll(self) -> int: ...
