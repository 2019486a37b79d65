"""Curves and phases at the resolution of a picture, however long the trace.

A position is a share of the trace's length, from 0 to 1.
"""

import collections
from dataclasses import dataclass, field

COLUMNS = 600

_COLUMN = 1 / COLUMNS
_SHORT = 4 * _COLUMN  # repeats that are any shorter cannot be told apart
_MOST_NAMES = 1000


class Curve:
    """The lowest and the highest value in each column."""

    def __init__(self) -> None:
        self.lows: list[int] = []
        self.highs: list[int] = []
        self._value = 0

    def add(self, position: float, value: int) -> None:
        """Positions must not decrease."""
        if position * COLUMNS >= len(self.highs):
            self.extend(position)
        self._value = value
        if value > self.highs[-1]:
            self.highs[-1] = value
        elif value < self.lows[-1]:
            self.lows[-1] = value

    def extend(self, position: float) -> None:
        """Continue at the last value."""
        columns = [self._value] * (min(int(position * COLUMNS) + 1, COLUMNS) - len(self.highs))
        self.lows += columns
        self.highs += columns


@dataclass
class Phase:
    """When any thread was in a phase. The name None stands for several phases."""

    name: str | None
    repeats: int = 0
    spans: list[tuple[float, float]] = field(default_factory=list)

    def cover(self, start: float, end: float) -> None:
        """Add a span that ends no earlier than the others."""
        while self.spans:
            earlier_start, earlier_end = self.spans[-1]
            blurred = min(end - start, earlier_end - earlier_start) < _SHORT
            if start >= earlier_end + (_COLUMN if blurred else 0):
                break
            start = min(start, self.spans.pop()[0])
        self.spans.append((start, end))

    def length(self) -> float:
        return sum(end - start for start, end in self.spans)


class Phases:
    def __init__(self) -> None:
        self._phases: dict[str | None, Phase] = {}
        self._depths: dict[str | None, collections.Counter[int]] = {}  # of each thread
        self._starts: dict[str | None, float] = {}

    def _named(self, name: str) -> Phase:
        key = name if name in self._phases or len(self._phases) < _MOST_NAMES else None
        if key not in self._phases:
            self._phases[key], self._depths[key] = Phase(key), collections.Counter()
        return self._phases[key]

    def enter(self, name: str, thread: int, position: float) -> None:
        phase = self._named(name)
        phase.repeats += 1
        self._depths[phase.name][thread] += 1
        self._starts.setdefault(phase.name, position)

    def leave(self, name: str, thread: int, position: float) -> None:
        phase = self._named(name)
        depths = self._depths[phase.name]
        if thread not in depths:  # it began before the trace
            phase.repeats += 1
            phase.cover(0, position)
            return
        depths[thread] -= 1
        if not depths[thread]:
            del depths[thread]
        if not depths:
            phase.cover(self._starts.pop(phase.name), position)

    def finish(self, most: int) -> list[Phase]:
        """Return the phases in order of their start, with the shortest folded into one."""
        while self._starts:
            name, start = self._starts.popitem()
            self._phases[name].cover(start, 1)
        phases = sorted(self._phases.values(), key=lambda phase: phase.spans[0][0])
        if len(phases) <= most:
            return phases
        named = [phase for phase in phases if phase.name is not None]
        kept = {phase.name for phase in sorted(named, key=Phase.length)[1 - most :]}
        rest = [phase for phase in phases if phase.name not in kept]
        others = Phase(None, sum(phase.repeats for phase in rest))
        for span in sorted((s for phase in rest for s in phase.spans), key=lambda s: s[1]):
            others.cover(*span)
        return [*(phase for phase in phases if phase.name in kept), others]
