"""Which pools are installed at present."""

from typing import TYPE_CHECKING

from cupy_pools._device_pool import MemoryPool
from cupy_pools._pinned_pool import PinnedMemoryPool

if TYPE_CHECKING:
    from cupy_pools._install import Installation

stack: "list[Installation]" = []


def installed_pool() -> MemoryPool | None:
    return next((entry.device for entry in reversed(stack) if entry.device is not None), None)


def installed_pinned_pool() -> PinnedMemoryPool | None:
    return next((entry.pinned for entry in reversed(stack) if entry.pinned is not None), None)
