from typing import Any, final

from cupy_pools._native.heap import Heap
from cupy_pools._native.holds import Holds
from cupy_pools._native.streams import Streams
from cupy_pools._observer import Observer
from cupy_pools._supply import Supply

@final
class DevicePool:
    device: int
    heap: Heap
    holds: Holds
    supply: Supply
    streams: Streams
    def __new__(
        cls,
        streams: Streams,
        device: int,
        supply: Supply,
        protect_graphs: bool,
        observers: list[Observer],
    ) -> DevicePool: ...
    def poll(self) -> None: ...
    def share(self) -> None: ...
    def release(self, keep: int = 0, stream: Any = None) -> int: ...
    def free_bytes(self) -> int: ...
    def total_bytes(self) -> int: ...
    def free_blocks(self) -> int: ...
    def reset_peak(self) -> None: ...
