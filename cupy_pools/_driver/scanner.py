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

_RANGES = 16  # in a batch
_PIECE = 16384  # bytes

SOURCE = f"#define RANGES {_RANGES}\n#define PIECE {_PIECE}ULL\n"
SOURCE += r"""
typedef unsigned long long u64;
struct Range { u64 start, length, byte, cell; };  // cell 0 means "fill"
struct Batch { u64* cells; Range ranges[RANGES]; };

#ifdef __HIP__  // AMD's GPUs pass atomics on host memory to PCIe, which has no minimum
#define atomicMin swap_in_if_lower
__device__ void swap_in_if_lower(u64* cell, u64 value) {
    for (u64 expected = ~0ULL; value < expected;) {
        const u64 found = atomicCAS_system(cell, expected, value);
        expected = found == expected ? value : found;
    }
}
#endif

// Each block takes one piece of one range, so a guard costs one block beside a large array.
extern "C" __global__ void scan(const Batch batch) {
    u64 piece = blockIdx.x;
    int index = 0;
    for (; index < RANGES; ++index) {
        const u64 pieces = (batch.ranges[index].length + 15) / PIECE + 1;
        if (piece < pieces) break;
        piece -= pieces;
    }
    if (index == RANGES) return;
    const Range range = batch.ranges[index];
    const u64 end = range.start + range.length, word = range.byte * 0x0101010101010101ULL;
    const u64 from = (range.start & ~15ULL) + piece * PIECE;
    const u64 to = from + PIECE < end ? from + PIECE : end;
    for (u64 at = from + 16 * threadIdx.x; at < to; at += 16 * blockDim.x) {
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
_BATCH = np.dtype(f"V{8 + 32 * _RANGES}")
_THREADS = 128  # HIP allows 2**32 in a launch, which then cover 512 GiB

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
            batch, total = ranges[first : first + _RANGES], 0
            words = [address]
            for start, length, byte, reporter in batch:
                cell = 0
                if reporter is not None:
                    cell = next(self._turns)
                    if cell % _CELLS_PER_POLL == 0:
                        self.poll()
                    self._checks[cell] = start, start + length, reporter
                words += start, length, byte, cell
                total += length
            packed = array.array("Q", words).tobytes().ljust(_BATCH.itemsize, b"\0")
            grid = (total // _PIECE + 1 + len(batch),)  # no fewer than the pieces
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
