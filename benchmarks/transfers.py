"""Copies to and from ordinary NumPy arrays, with `install()` and on CuPy's own. Needs a GPU.

The two take turns in one process. An upload is timed until it has arrived. The last table
shows what bounds a large transfer: the link, or the host's memory.
"""

import contextlib
import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import cupy
import numpy as np
from trials import GIB, MIB, print_table

import cupy_pools
from cupy_pools._base.sizes import format_size
from cupy_pools._native.transfers.copy_threads import CopyThreads
from cupy_pools._native.transfers.staged_copy import Link
from cupy_pools._transfers.arrays import LEAST_BYTES
from cupy_pools._transfers.staging import RING_BYTES
from cupy_pools._transfers.threads import MOST_THREADS

SIZES = (1, 4096, MIB, 4 * MIB, LEAST_BYTES, 16 * MIB, 64 * MIB, 256 * MIB, GIB)
SIZES_BY_CORES = {1: (1, LEAST_BYTES, 16 * MIB, 256 * MIB), 2: (LEAST_BYTES, 16 * MIB)}
SECONDS_A_TURN = 0.003
BYTES_A_CELL = 3 * GIB  # over all its rounds, of which it has 3 to 21
synchronize = cupy.cuda.Stream.null.synchronize

CASES: dict[str, Callable[[np.ndarray, cupy.ndarray], object]] = {
    "asarray": lambda host, array: (cupy.asarray(host), synchronize()),
    "set": lambda host, array: (array.set(host), synchronize()),
    "get": lambda host, array: array.get(),
    "get(out=)": lambda host, array: array.get(out=host),
}


def seconds_each(call: Callable[..., object], *arguments: object) -> float:
    call(*arguments)  # fills the caches
    times: list[float] = []
    end = time.perf_counter() + SECONDS_A_TURN
    while (start := time.perf_counter()) < end or not times:
        call(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def cell(nbytes: int, theirs: Sequence[float], ours: Sequence[float]) -> str:
    medians = statistics.median(theirs), statistics.median(ours)
    if nbytes < MIB:
        figures = f"{medians[0] * 1e6:.1f}, {medians[1] * 1e6:.1f} µs"
    else:
        figures = f"{nbytes / medians[0] / 1e9:.1f}, {nbytes / medians[1] / 1e9:.1f} GB/s"
    return f"{figures}: {statistics.median(np.divide(theirs, ours)):.2f}x"


def take_turns(case: Callable[..., object], nbytes: int) -> str:
    host, array = np.ones(nbytes, np.uint8), cupy.empty(nbytes, np.uint8)
    theirs, ours = [], []
    for _ in range(min(max(BYTES_A_CELL // nbytes, 3), 21)):
        theirs.append(seconds_each(case, host, array))
        with cupy_pools.install(report=False):
            ours.append(seconds_each(case, host, array))
    return cell(nbytes, theirs, ours)


def compare(sizes: Sequence[int]) -> None:
    rows = [[format_size(n), *(take_turns(case, n) for case in CASES.values())] for n in sizes]
    print_table([["CuPy's, ours", *CASES], *rows])


def show_bounds() -> None:
    host, array = np.ones(GIB, np.uint8), cupy.empty(GIB, np.uint8)
    rows = [["1 GiB, GB/s", "up", "down"]]

    def add(title: str, *calls: tuple[object, ...]) -> None:
        times = [statistics.median(seconds_each(*call) for _ in range(3)) for call in calls]
        rows.append([title, *(f"{GIB / seconds / 1e9:.1f}" for seconds in times)])

    with cupy_pools.install(report=False) as pools:
        pinned = pools.pinned.empty(GIB, np.uint8)
        add("the link", (CASES["set"], pinned, array), (CASES["get(out=)"], pinned, array))
        no_link = Link([ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value] * 7)
        threads = CopyThreads()
        threads.start(MOST_THREADS - 1)
        where = host.ctypes.data, 0, GIB, pinned.ctypes.data, RING_BYTES, 0, True
        alone = [(no_link.move, threads, threads.helpers, up, *where) for up in (True, False)]
        add(f"{MOST_THREADS} threads, without the link", *alone)
        for cores in (2, 4, 8):
            with on_cores(cores):
                calls = (CASES["asarray"], host, array), (CASES["get"], host, array)
                add(f"on {cores} cores", *calls)
    print_table(rows)


def main() -> None:
    compare(SIZES)
    for cores, sizes in SIZES_BY_CORES.items():
        print(f"\nCores: {cores}")
        with on_cores(cores):
            compare(sizes)
    print()
    show_bounds()


if __name__ == "__main__":
    main()
