"""The memory and the time of wilson.py's solver under each allocator. Needs a GPU to itself.

Time: set-up, solve and measurement from an empty pool on a free card, with the allocators
interleaved. Every run's true residual is checked. Calls are cudaMalloc + cudaFree.

Least memory: plain cudaMalloc takes all of the card but the large lattice's live peak, then
2% less of it each time, until the solver ends. As every iteration makes the same requests,
a room is first tried with three iterations; the one reported is confirmed by a whole solve.
"""

import argparse
import statistics
import sys
import time

import cupy
import wilson
from card import Card
from trials import (
    ALLOCATORS,
    CUPY,
    MIB,
    NO_MEMORY,
    OURS,
    Job,
    Outcome,
    Tick,
    format_calls,
    format_time,
    print_table,
)

import cupy_pools

TINY, SMALL, LARGE = (4, 4, 4, 4), (16, 8, 8, 8), (48, 24, 24, 24)
ROUNDS = {SMALL: 7, LARGE: 3}
PROBE_ITERATIONS = 3
ROOM_STEP = 1.02
MOST_ROOM = 3
MODEST_ROOM = 1.15
TRIAL_SECONDS = 30.0


def solver(lattice: wilson.Lattice, iterations: int = wilson.MAX_ITERATIONS) -> Job:
    def job(tick: Tick) -> wilson.Result:
        return wilson.run(cupy, lattice, max_iterations=iterations, monitor=tick)

    return job


def name_of(lattice: wilson.Lattice) -> str:
    return "x".join(map(str, lattice))


def solved(outcome: Outcome) -> bool:
    return outcome.ended and outcome.value.converged


def print_row(label: str, allocator: str, outcome: Outcome) -> None:
    row = f"{label:<20}{allocator:<11}{outcome.status:<14}{format_time(outcome.seconds):>10}"
    row += f" {format_calls(outcome.calls):<8}"
    if outcome.ended:
        row += f" residual {outcome.value.residual:.1e} in {outcome.value.iterations}"
    print(row, flush=True)


class Study:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.timings: dict[tuple[wilson.Lattice, str], list[Outcome]] = {}
        self.least: dict[str, Outcome] = {}
        self.modest: dict[str, Outcome] = {}
        self.refused: dict[str, int] = {}  # the most room in which each ran out of memory
        self.stopped: dict[str, str] = {}
        self.peak = 0

    def time_solves(self, lattice: wilson.Lattice, deadline: float) -> None:
        """Run whole rounds only, at least one, each beginning with another allocator."""
        for turn in range(ROUNDS[lattice]):
            start = time.monotonic()
            for offset in range(len(ALLOCATORS)):
                allocator = ALLOCATORS[(turn + offset) % len(ALLOCATORS)]
                outcome = self.card.trial(allocator, None, solver(lattice), TRIAL_SECONDS)
                self.timings.setdefault((lattice, allocator), []).append(outcome)
                print_row(name_of(lattice), allocator, outcome)
            if 2 * time.monotonic() - start > deadline:
                return

    def find_peak(self) -> None:
        job = solver(LARGE, PROBE_ITERATIONS)
        outcome = self.card.trial(OURS, None, job, TRIAL_SECONDS)
        if not outcome.ended:
            raise RuntimeError(f"the solver fails on a free card: {outcome.status}")
        self.peak = outcome.stats.peak_live_bytes

    def find_least_memory(self, allocator: str, deadline: float) -> None:
        """Go upwards: bisection assumes that more room never fails, which does not hold."""
        room = float(self.peak)
        while room < min(MOST_ROOM * self.peak, self.card.capacity()):
            if time.monotonic() > deadline:
                self.stopped[allocator] = "search out of time"
                return
            for job in (solver(LARGE, PROBE_ITERATIONS), solver(LARGE)):
                outcome = self.card.trial(allocator, int(room), job, TRIAL_SECONDS)
                print_row(f"in {self._format_room(outcome.free_bytes)}", allocator, outcome)
                if not outcome.ended:
                    break
            if solved(outcome):
                self.least[allocator] = outcome
                return
            if outcome.status != NO_MEMORY:
                self.stopped[allocator] = "not converged" if outcome.ended else outcome.status
                return
            self.refused[allocator] = outcome.free_bytes
            room *= ROOM_STEP

    def solve_in_modest_room(self, allocator: str) -> None:
        room = int(MODEST_ROOM * self.peak)
        self.modest[allocator] = self.card.trial(allocator, room, solver(LARGE), TRIAL_SECONDS)

    def _modest_cells(self, allocator: str) -> tuple[str, str]:
        outcome = self.modest.get(allocator)
        if outcome is None or not solved(outcome):
            return "not run" if outcome is None else "FAILED", "-"
        return format_time(outcome.seconds), format_calls(outcome.calls)

    def _format_room(self, nbytes: int) -> str:
        return f"{nbytes // MIB} MiB, {nbytes / self.peak:.2f}x"

    def _memory_cells(self, allocator: str) -> tuple[str, str, str]:
        if allocator in self.least:
            least = self.least[allocator]
            room = self._format_room(least.free_bytes)
            return room, format_time(least.seconds), format_calls(least.calls)
        notes = [self.stopped[allocator]] if allocator in self.stopped else []
        if allocator in self.refused:
            notes.insert(0, f"over {self._format_room(self.refused[allocator])}")
        return "; ".join(notes) or "not run", "-", "-"

    def _time_cells(self, lattice: wilson.Lattice, allocator: str) -> tuple[str, ...]:
        outcomes = self.timings.get((lattice, allocator), [])
        if not outcomes or not all(map(solved, outcomes)):
            return "FAILED" if outcomes else "not run", "-", "-", "-", "-"
        times = [outcome.seconds for outcome in outcomes]
        theirs = self.timings.get((lattice, CUPY), [])
        ratios = [
            a.seconds / b.seconds for a, b in zip(outcomes, theirs, strict=False) if solved(b)
        ]
        worst = max((outcome.value for outcome in outcomes), key=lambda result: result.residual)
        return (
            f"{format_time(statistics.median(times))} of {len(times)}",
            f"{min(times) * 1000:.0f} to {max(times) * 1000:.0f} ms",
            f"{statistics.median(ratios):.3f}" if ratios else "-",
            format_calls(outcomes[-1].calls),
            f"{worst.residual:.1e} in {worst.iterations}",
        )

    def summarise(self) -> bool:
        """Print the table. Return whether every solve that was timed converged."""
        print(f"\n{self.card.name}, CuPy {cupy.__version__}, {TRIAL_SECONDS:g} s a trial")
        print(f"Live peak of {name_of(LARGE)}: {self.peak / MIB:.0f} MiB")
        labels = ["", "least memory", "  time there", "  calls there"]
        labels += [f"time in {MODEST_ROOM}x", "  calls there"]
        columns = [
            [name, *self._memory_cells(name), *self._modest_cells(name)] for name in ALLOCATORS
        ]
        for lattice in ROUNDS:
            labels += [f"{name_of(lattice)}, median", "  range", "  time / CuPy's", "  calls"]
            labels += ["  residual, iterations"]
            for column, name in zip(columns, ALLOCATORS, strict=True):
                column += self._time_cells(lattice, name)
        print_table(list(zip(labels, *columns, strict=True)))
        return all(solved(outcome) for runs in self.timings.values() for outcome in runs)


def record(path: str) -> bool:
    """Trace one whole solve of the large lattice, with its phases."""
    with cupy_pools.install(report=False), cupy_pools.trace(path):
        with cupy_pools.scope("set-up"):
            dirac, source = wilson.set_up(cupy, LARGE)
        with cupy_pools.scope("solve"):
            solution, iterations = wilson.solve(dirac, source)
        with cupy_pools.scope("measure"):
            result = wilson.measure(dirac, source, solution, iterations)
    print(f"traced {name_of(LARGE)} to {path}: residual {result.residual:.1e}", flush=True)
    return result.converged


def main(argv: list[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--warm-up", action="store_true", help="only compile the kernels")
    parser.add_argument("--trace", metavar="FILE", help="also record one large solve")
    parser.add_argument("--seconds", type=float, default=90, help="the time to plan for")
    options = parser.parse_args(argv)
    if options.warm_up:
        result = wilson.run(cupy, TINY)
        print(f"compiled in {time.monotonic() - start:.1f} s, residual {result.residual:.1e}")
        return 0 if result.converged else 1

    def share(fraction: float) -> float:
        """Return the moment at which this much of the remaining time is gone."""
        now = time.monotonic()
        return now + fraction * (start + options.seconds - now)

    study = Study(Card())
    study.card.warm_up(solver(TINY, 2))
    try:
        study.find_peak()
        study.time_solves(SMALL, share(0.2))
        for done, allocator in enumerate(ALLOCATORS):
            study.find_least_memory(allocator, share(1 / (len(ALLOCATORS) - done + 0.5)))
            study.solve_in_modest_room(allocator)
        study.time_solves(LARGE, share(1))
    finally:  # the trials so far are worth their table, whatever stopped the rest
        converged = study.summarise()
    study.card.leave(None)
    traced = options.trace is None or record(options.trace)
    return 0 if converged and traced and not study.card.errors else 1


if __name__ == "__main__":
    sys.exit(main())
