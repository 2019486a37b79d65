"""Segments made of pages, which can be cut apart and resized: `backing="vmm"`.

A page is one handle of the driver, mapped whole. It is the unit of release.
"""

import bisect
import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from cupy_pools._driver import Driver, Memory, VirtualMemory
from cupy_pools._sizes import MIB, round_up
from cupy_pools._sources import DeviceSource

LARGE_PAGE = 32 * MIB
LARGEST_GROWTH = 2  # a run reserves addresses for this many times its size


class _Page(NamedTuple):
    start: int
    end: int
    handle: int


class _Addresses:
    """A reserved range, which goes back with the last run that lies in it."""

    start = 0

    def __init__(self, driver: Driver, device: int, memory: VirtualMemory, nbytes: int) -> None:
        self.driver, self.device, self.memory = driver, device, memory
        self.pid = os.getpid()
        self.nbytes = nbytes
        self.start = memory.reserve_addresses(nbytes)

    def is_abandoned(
        self,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
        getpid: Callable[[], int] = os.getpid,
    ) -> bool:
        return is_finalizing() or getpid() != self.pid

    def __del__(self) -> None:
        if self.start and not self.is_abandoned():
            self.driver.streams.call_relaxed(
                self.memory.free_addresses, self.start, self.nbytes
            )


class Run:
    """Pages at consecutive addresses."""

    owns_pages = False
    is_settled = False
    """Whether a barrier has passed since its last use."""

    def __init__(self, addresses: _Addresses, ptr: int, end: int, pages: list[_Page]) -> None:
        self._addresses = addresses
        self._pages = pages
        self.ptr = ptr
        self.largest_size = end - ptr

    def _mapped_end(self) -> int:
        return self._pages[-1].end if self._pages else self.ptr

    def extend(self, nbytes: int, page_size: int) -> None:
        """Map pages up to this size, or none at all."""
        memory, kept, start = self._addresses.memory, len(self._pages), self._mapped_end()
        end = self.ptr + round_up(nbytes, memory.granularity)
        try:
            for address in range(start, end, page_size):
                size = min(page_size, end - address)
                handle = memory.create(size)
                try:
                    memory.map(address, size, handle)
                except BaseException:
                    memory.release(handle)
                    raise
                self._pages.append(_Page(address, address + size, handle))
            if end > start:
                memory.grant_access(start, end - start)
        except BaseException:
            self._unmap_after(kept)  # nobody has had these pages
            raise

    def shorten(self, nbytes: int, page_size: int) -> None:
        """Keep only the full pages within this size, so that odd ones do not pile up."""
        kept = 0
        for page in self._pages:
            if page.end - page.start != page_size or page.end > self.ptr + nbytes:
                break
            kept += 1
        self._wait()
        self._unmap_after(kept)

    def _unmap_after(self, kept: int) -> None:
        memory, pages = self._addresses.memory, self._pages[kept:]
        if pages:
            del self._pages[kept:]
            memory.unmap(pages[0].start, pages[-1].end - pages[0].start)
            for page in pages:
                memory.release(page.handle)

    def _wait(self) -> None:
        """Unlike cudaFree, unmapping waits for no kernel: neither ours nor a peer's."""
        driver, peers = self._addresses.driver, self._addresses.memory.peers
        if not self.is_settled:
            driver.barrier(self._addresses.device)
        for peer in set(peers).intersection(driver.active_devices()) if peers else ():
            driver.barrier(peer)

    def pages_within(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of the pages that lie wholly in this one. It may be empty."""
        first = bisect.bisect_left(self._pages, start, key=lambda page: page.start)
        beyond = bisect.bisect_right(self._pages, end, key=lambda page: page.end)
        if first >= beyond:
            return start, start
        return self._pages[first].start, self._pages[beyond - 1].end

    def halves(self, address: int) -> "tuple[Run, Run]":
        """Return the runs below and from a page's start. They do not own their pages yet."""
        index = bisect.bisect_left(self._pages, address, key=lambda page: page.start)
        end = self.ptr + self.largest_size
        return (
            Run(self._addresses, self.ptr, address, self._pages[:index]),
            Run(self._addresses, address, end, self._pages[index:]),
        )

    def _close(self) -> None:
        self._wait()
        self._unmap_after(0)

    def __del__(self) -> None:
        if self.owns_pages and self._pages and not self._addresses.is_abandoned():
            try:
                self._addresses.driver.streams.call_relaxed(self._close)
            except BaseException:
                self._addresses.start = 0  # pages are still mapped there
                raise


class PagedSource(DeviceSource):
    is_paged = True

    def __init__(self, driver: Driver, device: int, flushes: list[Callable[[], object]]) -> None:
        super().__init__(driver, device, None, flushes)
        memory = driver.virtual_memory(device)
        if memory is None:
            raise RuntimeError(
                f"GPU {device} has no virtual memory management, which backing='vmm' needs: "
                "use the default, backing='malloc'"
            )
        self._memory = memory
        self._large_page = round_up(LARGE_PAGE, memory.granularity)

    def acquire(self, nbytes: int) -> Memory | None:
        return self._acquire(functools.partial(self._map, self._large_page), nbytes)

    def acquire_small(self, nbytes: int) -> Memory | None:
        """Small arrays leave small holes, so their segments have the smallest pages."""
        return self._acquire(functools.partial(self._map, self._memory.granularity), nbytes)

    def resize(self, run: Run, nbytes: int) -> Memory | None:
        """Give an idle run another size, with as few new pages as will do."""
        return self._acquire(functools.partial(self._remap, run), nbytes)

    def _map(self, page_size: int, nbytes: int) -> Run:
        # Taking the rest of the card page by page, only to fail, would hurt its other users.
        if nbytes > page_size and nbytes > self._driver.free_memory():
            raise MemoryError
        span = round_up(nbytes, self._memory.granularity) * LARGEST_GROWTH
        addresses = _Addresses(self._driver, self._device, self._memory, span)
        run = Run(addresses, addresses.start, addresses.start + span, [])
        run.owns_pages = True
        run.extend(nbytes, page_size)
        return run

    def _remap(self, run: Run, nbytes: int) -> Run:
        run.shorten(nbytes, self._large_page)
        run.extend(nbytes, self._large_page)
        run.is_settled = False
        return run
