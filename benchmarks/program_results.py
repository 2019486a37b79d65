"""What the trials of programs.py come to, and their tables. Needs neither CuPy nor a GPU."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trials import ENDS, ERROR, GIB, NO_MEMORY

OUR_OPTIONS: dict[str, dict[str, Any]] = {
    "ours": {},
    "malloc": {"backing": "malloc"},
    "vmm": {"backing": "vmm"},
    "overflow": {"overflow": "50%"},
    "debug": {"debug": True},
    "unstaged": {},  # installed with transfers=False
}
OUR_POOLS, RIVALS = tuple(OUR_OPTIONS), ("async", "cupy")
WRONG = "wrong result"
MARKS = {NO_MEMORY: "X", ERROR: "ERROR", WRONG: "WRONG"}
LEGEND = """\
Room: free memory over the live peak. Baseline: CuPy's pool on a free card, once warm.
A cell: the second pass over the baseline, and the seconds that the first pass took longer.
X: out of memory. -: not run. Calls (to the driver), driver ms and views are for each pass."""

Counters = Mapping[str, Any]
_CALLS = ("driver_allocations", "driver_releases")
_PAGE_CALLS = ("page_creations", "page_releases", "page_maps", "page_unmaps")


def driver_calls(counters: Counters) -> int:
    """Count the calls in `dataclasses.asdict(pool.stats())`."""
    pages = sum(counters[name] for name in _PAGE_CALLS)
    return sum(counters[name] for name in _CALLS) + pages


def increments(totals: Sequence[float]) -> list[float]:
    return [after - before for before, after in zip([0, *totals], totals, strict=False)]


@dataclass
class Trial:
    """Passes on one pool, which starts empty. The lists hold the passes that ended."""

    pool: str
    room: float | None  # None is a free card
    free_bytes: int
    status: str = ENDS
    seconds: list[float] = field(default_factory=list)
    counters: list[Counters] = field(default_factory=list)  # only our pools have them
    error: str = ""
    barred_because: str | None = None  # why the default backing had to stay on segments

    @property
    def warm_seconds(self) -> float:
        return min(self.seconds[1:]) if self.status == ENDS else math.inf


@dataclass
class Result:
    """The trials of one program. The first is the baseline, and the second finds the peak."""

    name: str
    peak_varies: bool = False
    trials: list[Trial] = field(default_factory=list)
    failure: str = ""  # why its process stopped early

    @property
    def has_baseline(self) -> bool:
        return len(self.trials) > 1 and all(trial.status == ENDS for trial in self.trials[:2])

    @property
    def is_sound(self) -> bool:
        """Running out of memory in little room is a measurement, not a fault."""
        faulty = any(trial.status in (ERROR, WRONG) for trial in self.trials)
        return self.has_baseline and not faulty and not self.failure

    @property
    def peak_bytes(self) -> int:
        trials = self.trials if self.peak_varies else self.trials[:2]
        return max(int(found["peak_live_bytes"]) for t in trials for found in t.counters)

    def slowdown(self, trial: Trial) -> float:
        return trial.warm_seconds / self.trials[0].warm_seconds

    def in_rooms(self, pool: str) -> dict[float, Trial]:
        return {t.room: t for t in self.trials if t.pool == pool and t.room is not None}


def _rooms(results: Sequence[Result]) -> list[float]:
    return sorted({trial.room for result in results for trial in result.trials if trial.room})


def _time_cell(result: Result, trial: Trial) -> str:
    if trial.status != ENDS:
        return MARKS[trial.status]
    return f"{result.slowdown(trial):.2f} {trial.seconds[0] - trial.warm_seconds:+.2f}"


def _calls(passes: list[Counters]) -> Sequence[float]:
    return increments([driver_calls(counters) for counters in passes])


def _driver_ms(passes: list[Counters]) -> Sequence[float]:
    return increments([1000 * counters["driver_seconds"] for counters in passes])


def _views(passes: list[Counters]) -> Sequence[float]:
    return [counters["views"] for counters in passes]


def _host_mib(passes: list[Counters]) -> Sequence[float]:
    return [counters["peak_overflow_bytes"] / (1 << 20) for counters in passes]


_COUNTER_ROWS: dict[str, Callable[[list[Counters]], Sequence[float]]] = {
    "  calls": _calls,
    "  driver ms": _driver_ms,
    "  views": _views,
    "  peak MiB on host": _host_mib,
}


def format_passes(values: Sequence[float]) -> str:
    return "/".join(f"{value:.0f}" for value in values) or "-"


def heading(result: Result) -> str:
    if not result.has_baseline:
        return f"{result.name}: no baseline"
    baseline, peak = result.trials[:2]
    text = f"{result.name}: baseline {baseline.warm_seconds:.3f} s"
    text += f" (best of {len(baseline.seconds) - 1}), peak {result.peak_bytes / GIB:.2f} GiB"
    if result.peak_varies:
        text += " (it varies: each room is over the largest so far)"
    return f"{text}, ours on a free card {result.slowdown(peak):.2f}"


def program_rows(result: Result, pools: Sequence[str]) -> list[list[str]]:
    """Leave out a row of counters that are all zero."""
    rooms = _rooms([result])
    rows = [["", *(f"{room:g}x" for room in rooms)]]
    for pool in pools:
        trials = [result.in_rooms(pool).get(room) for room in rooms]
        rows.append([pool, *(_time_cell(result, trial) if trial else "-" for trial in trials)])
        for label, read in _COUNTER_ROWS.items():
            cells = [read(trial.counters if trial else []) for trial in trials]
            if any(map(any, cells)):
                rows.append([label, *map(format_passes, cells)])
    return rows if rooms else []


def faults(result: Result) -> list[str]:
    lines = [
        f"  {trial.pool} {f'in {trial.room:g}x' if trial.room else 'on a free card'}: "
        f"{trial.status} {trial.error}"
        for trial in result.trials
        if trial.status != ENDS and (trial.status != NO_MEMORY or trial.room is None)
    ]
    reasons = {trial.barred_because for trial in result.trials} - {None}
    lines += [f"  kept to segments: {reason}" for reason in reasons]
    return [*lines, f"  FAILED: {result.failure}"] if result.failure else lines


def median_rows(results: Sequence[Result], pools: Sequence[str]) -> list[list[str]]:
    """A trial that did not end counts as infinitely slow, so that failing gains nothing."""

    def cell(pool: str, room: float) -> str:
        ratios = [r.slowdown(trial) for r in results if (trial := r.in_rooms(pool).get(room))]
        if not ratios:
            return "-"
        median = statistics.median(ratios)
        ended = sum(map(math.isfinite, ratios))
        return f"{f'{median:.2f}' if math.isfinite(median) else 'X'} ({ended}/{len(ratios)})"

    rooms = _rooms(results)
    rows = [["", *(f"{room:g}x" for room in rooms)]]
    return rows + [[pool, *(cell(pool, room) for room in rooms)] for pool in pools]
