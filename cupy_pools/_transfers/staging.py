"""One transfer: its pinned memory, its threads, and what it leaves on the stream.

Note [Staging]
An array passes through a ring of pinned chunks. Reusing a chunk means waiting for it, and so
for all that the stream had queued before. An upload that must not do so watches its
chunks. If none leaves while the ring is full, the stream is busy, and the upload goes on
in a new ring of twice the size. At worst it stages the whole array, as CuPy always does.
"""

import time
from typing import Any

from numpy.typing import NDArray

from cupy_pools._base.optional_packages import import_cupy
from cupy_pools._base.sizes import MIB
from cupy_pools._driver.interface import Copies, Driver
from cupy_pools._native.transfers.staged_copy import Link
from cupy_pools._pools.pinned import PinnedMemoryPool
from cupy_pools._transfers.threads import Threads

# In a ring that fits the threads' caches, the link has to take each line back from a core.
RING_BYTES = 64 * MIB
_LEAST_RING = MIB
_LAST_DEFAULT_STREAM = 2
_INVALID_HANDLE = 400


class Staging:
    """`upload` and `download` return False if CuPy has to make the copy."""

    def __init__(self, pool: PinnedMemoryPool, driver: Driver) -> None:
        assert driver.copies is not None
        self.driver = driver
        self._copies: Copies = driver.copies
        self._pool = pool
        self._relaxed = driver.streams.call_relaxed
        self._link = Link(self._copies.functions)
        self.threads = Threads(driver)
        self._cupy: Any = import_cupy()

    def chosen_or_current(self, stream: Any) -> Any:
        if stream is None:
            return self.driver.current_stream(self.driver.streams.device())
        return stream

    def accepts(self, host: NDArray[Any] | None, stream: Any, device: int) -> bool:
        driver = self.driver
        driver.streams.device()  # raises in a fork, where the driver must not be called
        if not hasattr(stream, "device_id"):
            return False
        # Events must be of the stream's device, which a foreign stream does not tell.
        is_here = stream.device_id == device or stream.ptr <= _LAST_DEFAULT_STREAM
        if not is_here and driver.device_count() > 1:
            return False
        driver.ensure_context()
        if not self._copies.may_copy(stream.ptr):
            return False
        return host is None or self._copies.is_pageable(host.ctypes.data)

    def is_on_device(self, array: Any) -> bool:
        return self._copies.is_on_device(array.data.ptr)

    def download(self, source: Any, host: NDArray[Any], stream: Any) -> bool:
        if not self._copies.is_pageable(host.ctypes.data):  # under `numpy_allocator`
            return False
        return self._move_and_wait(False, host, source, stream)

    def upload(self, host: NDArray[Any], target: Any, stream: Any, *, waits: bool) -> bool:
        if waits:
            return self._move_and_wait(True, host, target, stream)
        self._relaxed(self._pool._drop_finished_uploads)
        if (ring := self._ring(min(host.nbytes, RING_BYTES))) is None:
            return False
        done = 0
        while True:
            larger = None
            try:
                done += self._move(True, host, target, done, ring, stream, False)
                if done < host.nbytes:
                    larger = self._ring(min(host.nbytes - done, 2 * len(ring)))
                    if larger is None:  # then CuPy waits too
                        self._relaxed(stream.synchronize)
                        done += self._move(True, host, target, done, ring, stream, True)
            finally:
                self._keep_until_sent(ring, target.data.device_id, stream)
            if larger is None:
                return True
            ring = larger

    def _move_and_wait(
        self, is_upload: bool, host: NDArray[Any], array: Any, stream: Any
    ) -> bool:
        if (ring := self._ring(min(host.nbytes, RING_BYTES))) is None:
            return False
        self._relaxed(stream.synchronize)  # or the threads would be taken and timed meanwhile
        try:
            self._move(is_upload, host, array, 0, ring, stream, True)
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != _INVALID_HANDLE:
                raise
            return False  # a stream of another context refuses our events
        finally:
            self._relaxed(stream.synchronize)
        return True

    def _move(
        self,
        is_upload: bool,
        host: NDArray[Any],
        array: Any,
        offset: int,
        ring: Any,
        stream: Any,
        may_wait: bool,
    ) -> int:
        threads, helpers = self.threads.for_transfer(array.data.device_id, host.nbytes)
        what = (
            is_upload,
            host.ctypes.data + offset,
            array.data.ptr + offset,
            host.nbytes - offset,
        )
        stays_cached = host.nbytes > len(ring) and self.threads.should_cache(helpers, len(ring))
        how = ring.ptr, len(ring), stream.ptr, may_wait, stays_cached
        start = time.perf_counter()
        status, done = self._relaxed(self._link.move, threads, helpers, *what, *how)
        if status:  # the runtime numbers its errors as the driver does
            raise self._cupy.cuda.runtime.CUDARuntimeError(status)
        flow = self._pool._traffic.up if is_upload else self._pool._traffic.down
        flow.add(done, time.perf_counter() - start, is_new=offset == 0)
        return int(done)

    def _ring(self, nbytes: int) -> Any:
        """Return a smaller one if the limit demands it, or None. Few sizes keep few idle."""
        size = max(1 << (nbytes - 1).bit_length(), _LEAST_RING)
        while size >= _LEAST_RING:
            try:
                return self._pool._malloc_staging(size)
            except MemoryError:
                size //= 2
            except OSError:  # a strict pool cannot place it
                break
        return None

    def _keep_until_sent(self, ring: Any, device: int, stream: Any) -> None:
        event = self.driver.record_event(device, stream.ptr)
        keep = self._cupy.cuda.pinned_memory._add_to_watch_list
        self._relaxed(keep, event, ring)
