"""The report's list of phases: the scopes that have ended, folded by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from cupy_pools._holdings import plural, printable
from cupy_pools._sizes import format_size

_MOST_LINES = 20


@dataclass(frozen=True)
class Phase:
    name: str | None  # None for all the names that came too late to be kept apart
    calls: int
    peak_bytes: int
    allocations: int


def describe_phases(phases: Sequence[Phase]) -> list[str]:
    """Return a line each for those with the highest peaks, in the order of first entry."""
    named = [phase for phase in phases if phase.name is not None]
    highest = set(sorted(named, key=lambda phase: -phase.peak_bytes)[:_MOST_LINES])
    shown = [phase for phase in phases if phase in highest]
    if rest := [phase for phase in phases if phase not in highest]:
        calls = sum(phase.calls for phase in rest)
        allocations = sum(phase.allocations for phase in rest)
        shown.append(Phase(None, calls, max(phase.peak_bytes for phase in rest), allocations))
    names = ["(others)" if phase.name is None else printable(phase.name) for phase in shown]
    width = max(map(len, names), default=0)
    return [
        f"{name:<{width}}  peak {format_size(phase.peak_bytes)}, "
        f"{plural(phase.allocations, 'allocation')} in {plural(phase.calls, 'call')}"
        for name, phase in zip(names, shown, strict=True)
    ]
