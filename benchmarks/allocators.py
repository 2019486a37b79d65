"""The cost of an allocation beside CuPy's pool, interleaved in one process. Needs a GPU."""

import argparse
import collections
import gc
import math
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy

import cupy_pools

Case = Callable[[Any], float]
LIVE_BLOCKS = 50_000


def log_uniform_sizes(count: int, seed: int) -> list[int]:
    generator = random.Random(seed)
    low, high = math.log(512), math.log(512 << 10)
    return [int(math.exp(generator.uniform(low, high))) for _ in range(count)]


FIRST_SIZES = log_uniform_sizes(LIVE_BLOCKS, seed=1)
LATER_SIZES = log_uniform_sizes(2 * LIVE_BLOCKS, seed=2)
VICTIMS = random.Random(3).choices(range(LIVE_BLOCKS), k=len(LATER_SIZES))


def repeat(function: Callable[[Any], object], argument: object, count: int) -> float:
    function(argument)
    start = time.perf_counter_ns()
    for _ in range(count):
        function(argument)
    return (time.perf_counter_ns() - start) / count


def warm(size: int) -> Case:
    return lambda pool: repeat(cupy.cuda.alloc, size, 50_000)


def warm_on_stream(size: int) -> Case:
    def case(pool: Any) -> float:
        with cupy.cuda.Stream(non_blocking=True):
            return repeat(cupy.cuda.alloc, size, 50_000)

    return case


def churn(pool: Any) -> float:
    alloc = cupy.cuda.alloc
    live = [alloc(size) for size in FIRST_SIZES]
    steps = list(zip(VICTIMS, LATER_SIZES, strict=True))
    for victim, size in steps[:LIVE_BLOCKS]:  # lets the free lists reach a steady state
        live[victim] = alloc(size)
    timed = steps[LIVE_BLOCKS:]
    start = time.perf_counter_ns()
    for victim, size in timed:
        live[victim] = alloc(size)
    return (time.perf_counter_ns() - start) / len(timed)


def cold(pool: Any) -> float:
    alloc = cupy.cuda.alloc
    start = time.perf_counter_ns()
    live = [alloc(size) for size in FIRST_SIZES]
    return (time.perf_counter_ns() - start) / len(live)


def add(pool: Any) -> float:
    array = cupy.ones(1024)
    cost = repeat(array.__add__, array, 5_000)
    cupy.cuda.Device().synchronize()
    return cost


CASES: dict[str, Case] = {
    "allocate + drop, 4 KiB": warm(4 << 10),
    "allocate + drop, 64 MiB": warm(64 << 20),
    "the same on a stream, 4 KiB": warm_on_stream(4 << 10),
    "the same on a stream, 64 MiB": warm_on_stream(64 << 20),
    "churn among 50,000 blocks": churn,
    "cold, each of 50,000 blocks": cold,
    "cupy.empty(1024)": lambda pool: repeat(cupy.empty, 1024, 20_000),
    "a + a, 1024 elements": add,
}
POOLS = {"CuPy": cupy.cuda.MemoryPool, "ours": cupy_pools.MemoryPool}


def measure(case: Case, make_pool: Callable[[], Any]) -> float:
    pool = make_pool()
    cupy.cuda.set_allocator(pool.malloc)
    gc.collect()
    try:
        return case(pool)
    finally:
        pool.free_all_blocks()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # A thread each: our pool creates its thread's dict of memory hooks, and CuPy's pool
    # is slower in a thread that has one.
    threads = {label: ThreadPoolExecutor(1) for label in POOLS}
    times = collections.defaultdict(list)
    for title, case in CASES.items():
        for _ in range(rounds):
            for label, make_pool in POOLS.items():
                times[title, label].append(
                    threads[label].submit(measure, case, make_pool).result()
                )
    print(f"{name}, CuPy {cupy.__version__}: ns per operation, medians of {rounds} rounds")
    print(f"{'':<32}{'CuPy':>8}{'ours':>8}{'ratio':>8}")
    for title in CASES:
        theirs, ours = (statistics.median(times[title, label]) for label in POOLS)
        print(f"{title:<32}{theirs:>8.0f}{ours:>8.0f}{theirs / ours:>7.2f}x")


if __name__ == "__main__":
    main()
