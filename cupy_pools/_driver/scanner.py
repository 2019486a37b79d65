"""The one kernel of debug mode, which fills and checks ranges of device memory.

It writes to host memory only where a check fails, so a clean run needs no copy or event.
"""

import time
from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import driver as driver_api
from cupy.cuda import runtime

from cupy_pools._driver.contexts import on_device
from cupy_pools._driver.interface import Driver, Range
from cupy_pools._driver.pinning import MAPPED, PORTABLE
from cupy_pools._native.driver.scan_batches import PIECE, RANGES, Cells

SOURCE = f"#define RANGES {RANGES}\n#define PIECE {PIECE}ULL\n"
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
_THREADS = 128  # HIP allows 2**32 in a launch, which then cover 512 GiB
_CELLS = 1 << 16  # many more than CUDA queues launches
_PATIENCE = 1.0  # seconds; the work ahead of a scan may itself be waiting for the host


class KernelScanner:
    """Implements `Scanner`. It lasts as long as the process, since its kernels may."""

    def __init__(self, driver: Driver, device: int) -> None:
        self._driver, self._device = driver, device
        self._loaded: list[tuple[Any, Any, Cells]] = []  # threads that race use the first
        self._spare_events: list[Any] = []

    def may_launch(self, stream: int) -> bool:
        try:
            return not runtime.streamIsCapturing(stream or runtime.streamLegacy)
        except RuntimeError:  # the legacy stream would join a capture, or this one has failed
            return False

    def _load(self) -> None:
        with on_device(self._driver, self._device):
            kernel = cupy.RawKernel(SOURCE, "scan").kernel
            cells = Cells(self._driver.host_alloc(8 * _CELLS, PORTABLE | MAPPED), _CELLS)
            self._loaded.append((kernel, cupy.cuda.Stream(non_blocking=True), cells))

    def run(self, ranges: Sequence[Range], is_on_stream: bool) -> None:
        if not self._loaded:
            self._load()
        if is_on_stream:
            null = runtime.streamPerThread if self._driver.null_is_per_thread else 0
            self._launch(ranges, self._driver.current_stream(self._device).ptr or null)
            return
        own_stream = self._loaded[0][1]
        with on_device(self._driver, self._device):
            try:
                self._launch(ranges, own_stream.ptr)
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

    def _launch(self, ranges: Sequence[Range], stream: int) -> None:
        kernel, _, cells = self._loaded[0]

        # Calling the kernel's object would add the cost of converting its argument.
        def launch(blocks: int, arguments: int) -> None:
            driver_api.launchKernel(
                kernel.ptr, blocks, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0
            )

        cells.submit(ranges, launch)

    def poll(self) -> None:
        if self._loaded:
            self._loaded[0][2].poll()
