"""A backing decides where a miss gets its memory. A source supplies it, with no policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from cupy_pools._backings.overflow_host import HostMemory
from cupy_pools._base.options import MaxIdle
from cupy_pools._base.sizes import Size
from cupy_pools._driver.interface import Memory
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.core.release_guard import ReleaseGuard
from cupy_pools._native.heap.request import Request


class Source(Protocol):
    is_idle: bool
    """Whether no kernel can be using a new segment, or one that has been released."""
    is_pinned: bool
    free_label: str
    """What an error calls `free_memory`."""

    def acquire(self, nbytes: int) -> Memory | None:
        """Return a segment, or None if memory has run out."""

    def granularity(self, nbytes: int, is_limited: bool) -> int:
        """Return the unit to which a segment of about this size is best rounded up."""

    def capacity(self) -> int:
        """Return what a percentage refers to."""

    def free_memory(self) -> int: ...
    def has_other_devices(self) -> bool:
        """Whether the process uses several GPUs, and releasing waits for a GPU."""

    def return_finished_blocks(self) -> None:
        """Have CuPy drop the blocks that it keeps for copies which are over by now."""

    def flush_other_caches(self) -> None: ...


@dataclass(frozen=True)
class Settings:
    """The options of a pool that its backings follow."""

    reserve: Size
    growth: Size
    max_idle: MaxIdle
    guard: ReleaseGuard
    is_launched: bool
    find_sharing: Callable[[], str | None]
    """Returns a sign that other processes or network cards may be given the memory."""
    overflow: Size
    host_memory: HostMemory
    warns_of_overflow: bool


@dataclass(frozen=True)
class Status:
    """What a report says of a backing."""

    option: str
    in_use: Literal["segments", "arena"]  # for new large blocks
    switched_at: int | None = None  # the number of the allocation
    switched_because: str | None = None
    barred_because: str | None = None

    def describe(self) -> list[str]:
        """Say nothing of a backing that the user chose."""
        lines = []
        if self.switched_at is not None:
            when = f"at allocation {self.switched_at:,}"
            lines.append(f"turned to the arena {when}: {self.switched_because}")
        if self.barred_because is not None:
            verb = "went back to" if lines else "must stay on"
            lines.append(f"{verb} segments: {self.barred_because}")
        return lines or (["segments; the arena was not needed"] * (self.option == "auto"))


PageList = list[tuple[int, int, int]]
"""The address, size and handle of each."""


class HostPages(Protocol):
    """What `overflow` adds to a miss. Each step returns whether it has served the request."""

    @property
    def limit(self) -> int:
        """0 if the option is off."""

    def open(self, core: DeviceCore) -> None: ...
    def place_early(self, core: DeviceCore, request: Request) -> bool:
        """Give idle host pages to a block that is expected to outlive many shortfalls."""

    def reuse(self, core: DeviceCore, request: Request) -> bool:
        """Take what the card has for a large block, and the rest from idle host pages."""

    def reuse_at_any_cost(self, core: DeviceCore, request: Request) -> bool:
        """The same for any block, once a barrier has freed other streams' host pages."""

    def grow(self, core: DeviceCore, request: Request) -> bool:
        """Take new host pages for what the card lacks."""

    def needed(self, core: DeviceCore, request: Request) -> int | None:
        """Return an `overflow` that would have served a failed request, if there is one."""

    def release(self, core: DeviceCore) -> int:
        """Release the idle host pages, and return their bytes."""

    def sites(self) -> list[tuple[int, int, int]]:
        """Return each call stack, with the bytes and blocks of all that it has had there."""


class Backing(Protocol):
    """There is one for each pool and device. It builds no error, and takes no lock.

    Other threads and finalizers may use the pool between any two of its steps. It is given
    the core at each call, since keeping it would leave a dead pool's memory to the collector.
    """

    @property
    def source(self) -> Source: ...
    @property
    def overflow(self) -> HostPages | None:
        """None if it could not have host pages, whatever the option."""

    def open(self, core: DeviceCore) -> None:
        """Prepare a new core."""

    def serve(self, core: DeviceCore, request: Request) -> bool:
        """Serve the request, giving up as little of the cache as will do."""

    def serve_at_any_cost(self, core: DeviceCore, request: Request) -> bool:
        """Serve the request, releasing all idle memory and cutting any hole if need be."""

    def release(self, core: DeviceCore, keep: int, stream: Any) -> int:
        """Release idle memory until at most `keep` bytes are free. Return the bytes."""

    def review(self, core: DeviceCore) -> None:
        """Look after a job that no longer misses: `max_idle` applies to it too."""

    def status(self) -> Status: ...
    def counters(self) -> dict[str, int]:
        """Return the fields of `Stats` that the core does not keep."""

    def idle_bytes(self, core: DeviceCore) -> int:
        """Return what `release` could give back now."""

    def pages_to_export(self, address: int, size: int) -> PageList:
        """Return the pages behind a live block, or none if it is not made of pages.

        Raises ValueError if they may not leave the process.
        """

    def would_fit_in_pages(self, core: DeviceCore, nbytes: int) -> bool:
        """Whether `backing="vmm"` would have served a request that this has failed."""


def backing_of(core: DeviceCore) -> Backing:
    backing: Backing = core.backing
    return backing


def source_of(core: DeviceCore) -> Source:
    return backing_of(core).source


def release_memory(core: DeviceCore, keep: int, stream: Any) -> int:
    """Do what a program's flush asks. Host pages are dear, so nothing else releases them."""
    backing = backing_of(core)
    released = backing.release(core, keep, stream)
    if backing.overflow is not None and stream is None:
        released += backing.overflow.release(core)
    return released
