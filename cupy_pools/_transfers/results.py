"""The pages behind the results of `get`. Faulting in new ones is most of a download's time.

Each result has a mapping to itself, so a small one never holds a large one's pages, and all
that is idle can be released. Results die in any thread and in finalizers, so there is no lock:
whoever pops a mapping from the dict owns it.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupy_pools._base.launcher import ranks_on_node
from cupy_pools._base.sizes import MIB, round_up
from cupy_pools._native.system.syscalls import Mapping
from cupy_pools._native.transfers.result_handler import empty_at, has_own_allocator
from cupy_pools._system.memory import Pages, topology

IDLE_SHARE = 0.02  # of the host's memory, for all ranks on it together
ALWAYS_NEW_PAGES = 32 * MIB  # below it, the C library reuses pages too
_ROUNDING = 64 * 1024  # not to a huge page, whose padding would be resident
_MOST_WASTE = 1.125


class Results:
    def __init__(self) -> None:
        self._pages = Pages(numa_node=None)  # they land where they are first written
        self._idle: dict[Mapping, int] = {}  # with their sizes, oldest first
        self._most_idle: int | None = None

    @property
    def idle_bytes(self) -> int:
        return sum(self._idle.copy().values())

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: Any) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        mapping = self._take(round_up(nbytes, _ROUNDING)) if has_own_allocator() else None
        if mapping is None:
            return np.empty(shape, dtype, order)
        give_back = functools.partial(self._give_back, mapping)
        return empty_at(mapping.ptr, nbytes, give_back, shape, dtype, order)

    def _take(self, nbytes: int) -> Mapping | None:
        if self._most_idle is None:
            self._most_idle = int(topology.total_memory() * IDLE_SHARE / ranks_on_node())
        for mapping, size in reversed(self._idle.copy().items()):
            if nbytes <= size <= nbytes * _MOST_WASTE and self._idle.pop(mapping, 0):
                return mapping
        if (new := self._pages.map(nbytes, gpu_node=None, populate=False)) is None:
            self.release(0)
        return new

    def _give_back(self, mapping: Mapping) -> None:
        if self._most_idle and mapping.size <= self._most_idle:
            if mapping.size >= ALWAYS_NEW_PAGES:  # without huge pages, it slows the reuse
                self._pages.mark_disposable(mapping)
            self._idle[mapping] = mapping.size
            self.release(self._most_idle)

    def release(self, keep: int) -> int:
        """Unmap the oldest until at most `keep` bytes are idle. Return the bytes."""
        idle = self._idle.copy()
        excess, released = sum(idle.values()) - keep, 0
        for mapping in idle:
            if released >= excess:
                break
            released += self._idle.pop(mapping, 0)
        return released

    def close(self) -> None:
        """Results that still live are unmapped at their end."""
        self._most_idle = 0
        self.release(0)
