"""What a pinned pool knows of the transfers that are staged through it."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass
class Flow:
    transfers: int = 0
    bytes: int = 0
    seconds: float = 0.0

    def add(self, nbytes: int, seconds: float, *, is_new: bool) -> None:
        self.transfers += is_new
        self.bytes += nbytes
        self.seconds += seconds


class IdleResults(Protocol):
    @property
    def idle_bytes(self) -> int: ...
    def release(self, keep: int) -> int: ...


@dataclass
class Traffic:
    up: Flow = field(default_factory=Flow)
    down: Flow = field(default_factory=Flow)
    results: IdleResults | None = None
