"""The one kernel of debug mode, which fills and checks ranges of device memory.

It writes to host memory only where a check fails, so a clean run needs no copy or event.
"""

import array
import ctypes
import itertools
import time
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from cupy_pools._driver.contexts import on_device
from cupy_pools._driver.interface import Driver, Range, Reporter
from cupy_pools._driver.pinning import MAPPED, PORTABLE

SOURCE = r"""
typedef unsigned long long u64;
struct Range { u64 start, length, byte, cell; };  // cell 0 means "fill"
struct Batch { u64* cells; Range ranges[16]; };

#ifdef __HIP__  // AMD's GPUs pass atomics on host memory to PCIe, which has no minimum
#define atomicMin swap_in_if_lower
__device__ void swap_in_if_lower(u64* cell, u64 value) {
    for (u64 expected = ~0ULL; value < expected;) {
        const u64 found = atomicCAS_system(cell, expected, value);
        expected = found == expected ? value : found;
    }
}
#endif

extern "C" __global__ void scan(const Batch batch) {
    const Range range = batch.ranges[blockIdx.y];
    const u64 end = range.start + range.length, word = range.byte * 0x0101010101010101ULL;
    const u64 step = 16ULL * gridDim.x * blockDim.x;
    u64 at = (range.start & ~15ULL) + 16ULL * (blockIdx.x * blockDim.x + threadIdx.x);
    for (; at < end; at += step) {
        if (at >= range.start && at + 16 <= end) {
            if (!range.cell) {
                *(ulonglong2*)at = make_ulonglong2(word, word);
                continue;
            }
            const ulonglong2 found = *(const ulonglong2*)at;
            if (found.x == word && found.y == word) continue;
        }
        const u64 first = at < range.start ? range.start : at;
        for (u64 byte = first; byte < at + 16 && byte < end; ++byte) {
            if (!range.cell) {
                *(unsigned char*)byte = (unsigned char)range.byte;
            } else if (*(const unsigned char*)byte != range.byte) {
                atomicMin(batch.cells + range.cell, byte);
                __threadfence_system();
                *(volatile u64*)batch.cells = 0;
                return;
            }
        }
    }
}
"""
_RANGES = 16  # in a batch
_BATCH = np.dtype(f"V{8 + 32 * _RANGES}")
_THREADS, _MOST_BLOCKS = 256, 1024
_BYTES_PER_BLOCK = _THREADS * 16 * 4

# Checks take the cells in turn, of which there are many more than CUDA queues launches.
# A cell gets the lowest address that differs. The first tells whether any has one.
_CELLS = 1 << 16
_CELLS_PER_POLL = 1 << 12  # or one long run would come round to a cell that is still unread
_EMPTY = (1 << 64) - 1

_PATIENCE = 1.0  # seconds; the work ahead of a scan may itself be waiting for the host


class KernelScanner:
    """Implements `Scanner`. It lasts as long as the process, since its kernels may."""

    def __init__(self, driver: Driver, device: int) -> None:
        self._driver, self._device = driver, device
        self._loaded: list[tuple[Any, Any, int, Any]] = []  # threads that race use the first
        self._checks: dict[int, tuple[int, int, Reporter]] = {}  # by cell
        self._spare_events: list[Any] = []
        self._turns = itertools.cycle(range(1, _CELLS))

    def may_launch(self, stream: int) -> bool:
        try:
            return not runtime.streamIsCapturing(stream or runtime.streamLegacy)
        except RuntimeError:  # the legacy stream would join a capture, or this one has failed
            return False

    def _load(self) -> None:
        with on_device(self._driver, self._device):
            # Its compiled function, which is quicker to call.
            kernel = cupy.RawKernel(SOURCE, "scan").kernel
            address = self._driver.host_alloc(8 * _CELLS, PORTABLE | MAPPED)
            ctypes.memset(address, 0xFF, 8 * _CELLS)
            cells = (ctypes.c_uint64 * _CELLS).from_address(address)
            self._loaded.append((kernel, cupy.cuda.Stream(non_blocking=True), address, cells))

    def run(self, ranges: Sequence[Range], is_on_stream: bool) -> None:
        if not self._loaded:
            self._load()
        if is_on_stream:
            self._launch(ranges, None)
            return
        own_stream = self._loaded[0][1]
        with on_device(self._driver, self._device):
            try:
                self._launch(ranges, own_stream)
            finally:
                runtime.streamSynchronize(own_stream.ptr)

    def wait_briefly(self, stream: int) -> None:
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = self._driver.record_event(self._device, stream)
        else:
            runtime.eventRecord(event.ptr, stream)
        deadline = time.monotonic() + _PATIENCE
        while not event.done and time.monotonic() < deadline:
            pass
        self._spare_events.append(event)

    def _launch(self, ranges: Sequence[Range], stream: Any) -> None:
        kernel, _, address, _ = self._loaded[0]
        for first in range(0, len(ranges), _RANGES):
            batch, longest = ranges[first : first + _RANGES], 0
            words = [address]
            for start, length, byte, reporter in batch:
                cell = 0
                if reporter is not None:
                    cell = next(self._turns)
                    if cell % _CELLS_PER_POLL == 0:
                        self.poll()
                    self._checks[cell] = start, start + length, reporter
                words += start, length, byte, cell
                longest = max(longest, length)
            packed = array.array("Q", words).tobytes().ljust(_BATCH.itemsize, b"\0")
            grid = (min(longest // _BYTES_PER_BLOCK + 1, _MOST_BLOCKS), len(batch))
            kernel(grid, (_THREADS,), (np.frombuffer(packed, _BATCH),), stream=stream)

    def poll(self) -> None:
        if not self._loaded or (cells := self._loaded[0][3])[0] == _EMPTY:
            return
        cells[0] = _EMPTY
        for cell, (start, end, reporter) in list(self._checks.items()):
            if (address := cells[cell]) != _EMPTY:
                cells[cell] = _EMPTY
                if start <= address < end:  # or its stream has stood still for a whole turn
                    reporter.report(address)
