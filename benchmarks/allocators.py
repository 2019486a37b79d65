"""The cost of allocating, beside every peer, interleaved in one process. Needs a GPU.

Each turn starts from an empty allocator. For single operations, the peers other than CuPy's
pool and the floor take part in every fifth round. RMM and PyTorch are optional, as are Cython
and a C compiler for the floor: a peer that is missing or too slow is shown as such.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cupy
from costs import OPERATIONS, PROGRAMS, Case
from peers import FLOOR, PEERS, Allocator
from trials import CUPY, OURS, print_table

MISSING, TIMED_OUT, NOT_RUN = "missing", "timed out", "-"
SECONDS_A_TURN = 5.0
RIVALS = (OURS, FLOOR, CUPY)
OTHERS_EVERY = 5  # rounds, for single operations, on which they are several times slower

Result = list[float] | str
"""The time of each round, or why there is none."""


def take_turn(case: Case, make: Callable[[], Allocator]) -> float | None:
    # Until a thread has a context, asking for its device is many times slower.
    cupy.cuda.runtime.memGetInfo()
    allocator = make()
    cupy.cuda.set_allocator(allocator.malloc)
    try:
        return case(time.perf_counter() + SECONDS_A_TURN)
    except TimeoutError:
        return None
    finally:
        cupy.cuda.set_allocator(None)
        gc.collect()
        cupy.cuda.Device().synchronize()
        allocator.free_all_blocks()


def find_missing() -> dict[str, str]:
    missing = {}
    for name, make in PEERS.items():
        try:
            make().free_all_blocks()
        except ImportError as error:
            print(f"{name} is missing: {error}")
            missing[name] = MISSING
    return missing


def compare(
    case: Case, rounds: int, left_out: dict[str, str], others_every: int = 1
) -> dict[str, Result]:
    results: dict[str, Result] = {name: left_out.get(name, []) for name in PEERS}
    names = list(PEERS)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            has_turn = name in RIVALS or turn % others_every == 0
            if has_turn and isinstance(times := results[name], list):
                # A thread each: our pool creates its thread's dict of memory hooks, and
                # CuPy's pool is slower in a thread that has one.
                with ThreadPoolExecutor(1) as thread:
                    seconds = thread.submit(take_turn, case, PEERS[name]).result()
                results[name] = TIMED_OUT if seconds is None else [*times, seconds]
    return results


def ratio(above: Result, below: Result) -> str:
    if isinstance(above, str) or isinstance(below, str):
        return NOT_RUN
    return f"{statistics.median(above) / statistics.median(below):.2f}x"


def row(title: str, results: dict[str, Result], scale: float, digits: int) -> list[str]:
    cells = [
        found if isinstance(found, str) else f"{statistics.median(found) * scale:.{digits}f}"
        for found in results.values()
    ]
    ours = results[OURS]
    return [title, *cells, ratio(results[CUPY], ours), ratio(ours, results[FLOOR])]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    missing = find_missing()
    for program in PROGRAMS.values():
        take_turn(program, PEERS[CUPY])  # compiles its kernels
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    gc.freeze()  # or each turn would wait for a collection through PyTorch's objects
    rows = [["", *PEERS, "CuPy / ours", "ours / floor"]]
    for title, case in OPERATIONS.items():
        rows.append(row(f"{title}, ns", compare(case, rounds, missing, OTHERS_EVERY), 1e9, 0))
        print(*rows[-1], sep=" | ", flush=True)
    for title, case in PROGRAMS.items():
        results = compare(case, rounds, missing | {FLOOR: NOT_RUN})
        rows.append(row(f"{title}, ms", results, 1e3, 1))
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"\n{name}, CuPy {cupy.__version__}: medians of {rounds} rounds")
    print_table(rows)


if __name__ == "__main__":
    main()
