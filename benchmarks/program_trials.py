"""The process in which programs.py runs one program.

Its arguments are the program's name and a descriptor for its answers. It warms up, says
"ready", and holds no pool memory until a plan comes on standard input. Then it answers with
a line of JSON for each trial.
"""

import contextlib
import dataclasses
import gc
import json
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

import cupy
import numpy as np
from card import Card, is_out_of_memory
from program_results import OUR_OPTIONS, OUR_POOLS, RIVALS, WRONG, Trial
from real_jobs import JOBS, PEAK_VARIES, Pass
from trials import ENDS, ERROR, NO_MEMORY

import cupy_pools
from cupy_pools._backings.interface import backing_of

BASELINE_REPEATS = 3
VARYING_PEAK_PASSES = 6
TOLERANCES = {"float32": 1e-3, "float64": 1e-7}  # some kernels add in no fixed order
WARM_UP_ATTEMPTS = 20
SETTLE_SECONDS = 2.0


def agrees(result: np.ndarray, expected: np.ndarray) -> bool:
    if np.array_equal(result, expected):  # the usual case, and much the quicker test
        return True
    tolerance = TOLERANCES[expected.dtype.name]
    floor = tolerance * np.abs(expected).mean()
    return result.shape == expected.shape and np.allclose(result, expected, tolerance, floor)


@contextlib.contextmanager
def as_default_pool(name: str) -> Iterator[Any]:
    """Make a fresh pool the one that CuPy allocates from, and that libraries flush."""
    if name in OUR_POOLS:
        pool = cupy_pools.MemoryPool(**OUR_OPTIONS[name])
        pinned = cupy_pools.PinnedMemoryPool(debug=name == "debug")
        with cupy_pools.install(pool, pinned, report=False, transfers=name != "unstaged"):
            yield pool
        return
    previous = cupy.get_default_memory_pool()
    pool = cupy.cuda.MemoryAsyncPool() if name == "async" else cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    cupy._default_memory_pool = pool
    try:
        yield pool
    finally:
        cupy.cuda.set_allocator(previous.malloc)
        cupy._default_memory_pool = previous


def give_back(name: str, pool: Any) -> None:
    """Empty the pool. FFT plans hold its memory, and each thread has its own cache of them."""
    cupy.fft.config.get_plan_cache().clear()
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        gc.collect()
        cupy.cuda.runtime.deviceSynchronize()
        if not pool.used_bytes() or time.monotonic() > deadline:
            break
        time.sleep(0.05)  # Dask's other tasks run on after one has failed
    pool.free_all_blocks()
    if kept := pool.total_bytes():
        print(f"warning: {name} kept {kept:,} bytes after its trial", file=sys.stderr)


class Bench:
    def __init__(self, run: Pass) -> None:
        self._run = run
        self._card = Card()
        self._expected: np.ndarray | None = None
        # CuPy's pool is slower in a thread that ours has used. The threads last, since each
        # has its own handles to cuBLAS and the like, which take card memory and time.
        self._threads = dict.fromkeys(OUR_POOLS, ThreadPoolExecutor(1))
        self._threads |= dict.fromkeys(RIVALS, ThreadPoolExecutor(1))

    def warm_up(self) -> None:
        """Load the kernels and libraries, in both threads."""
        for name in ("cupy", "ours"):
            for _ in range(WARM_UP_ATTEMPTS):
                trial = self.trial(name, passes=1)
                if trial.status != NO_MEMORY:
                    break
                time.sleep(1)  # the other programs are warming up on the same card
            if trial.status in (NO_MEMORY, ERROR):
                sys.exit(f"warm-up on {name}: {trial.error}")
        self._expected = None  # the baseline will set it

    def measure(
        self, pairs: Sequence[tuple[str, float]], repeats: int, peak_varies: bool
    ) -> Iterator[Trial]:
        """Yield the baseline, the trial that finds the peak, and one for each pool and room."""
        yield (baseline := self.trial("cupy", 1 + max(repeats, BASELINE_REPEATS)))
        passes = max(1 + repeats, VARYING_PEAK_PASSES if peak_varies else 0)
        yield (on_free_card := self.trial("ours", passes))
        if baseline.status == on_free_card.status == ENDS:
            peak = on_free_card.counters[-1]["peak_live_bytes"]
            for name, room in pairs:
                yield (trial := self.trial(name, 1 + repeats, room, peak))
                if peak_varies and trial.counters:
                    peak = max(peak, trial.counters[-1]["peak_live_bytes"])

    def trial(self, name: str, passes: int, room: float | None = None, peak: int = 0) -> Trial:
        return self._threads[name].submit(self._trial, name, passes, room, peak).result()

    def _trial(self, name: str, passes: int, room: float | None, peak: int) -> Trial:
        with as_default_pool(name) as pool:
            trial = Trial(name, room, self._card.leave(int(room * peak) if room else None))
            while trial.status == ENDS and len(trial.seconds) < passes:
                if trial.seconds:
                    gc.collect()  # or the last pass's dead cycles would count as live
                self._one_pass(trial, pool)
            give_back(name, pool)
        return trial

    def _one_pass(self, trial: Trial, pool: Any) -> None:
        start = time.perf_counter()
        try:
            result = self._run()
            cupy.cuda.runtime.deviceSynchronize()
            if trial.pool == "debug":
                pool.check()
        except Exception as error:
            # Only text leaves the handler: a traceback would keep the job's arrays alive.
            trial.status = NO_MEMORY if is_out_of_memory(error) else ERROR
            # Our second line has the live bytes, which tell whether any pool could have served.
            trial.error = " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])
            if trial.status == ERROR:
                sys.excepthook(type(error), error, error.__traceback__)
            return
        trial.seconds.append(time.perf_counter() - start)
        if trial.pool in OUR_POOLS:
            trial.counters.append(dataclasses.asdict(pool.stats()))
            trial.barred_because = backing_of(pool._current()).status().barred_because
        if self._expected is None:
            self._expected = result
        elif not agrees(result, self._expected):
            trial.status = WRONG

    def record(self, target: Path) -> None:
        """Write the trace of one pass on a free card."""
        self._card.leave(None)
        self._threads["ours"].submit(self._trace, target).result()

    def _trace(self, path: Path) -> None:
        with as_default_pool("ours") as pool:
            with cupy_pools.trace(path):
                self._run()
            give_back("ours", pool)


def main(name: str, answers: TextIO) -> None:
    bench = Bench(JOBS[name]())
    bench.warm_up()
    print("ready", file=answers)
    plan = json.loads(sys.stdin.readline())
    for trial in bench.measure(plan["pairs"], plan["repeats"], name in PEAK_VARIES):
        print(json.dumps(dataclasses.asdict(trial)), file=answers)
    if plan["record"]:
        bench.record(Path(plan["record"], f"{name}.jsonl.gz"))


if __name__ == "__main__":
    with open(int(sys.argv[2]), "w", buffering=1, closefd=False) as pipe:
        main(sys.argv[1], pipe)
