"""When blocks may cut any hole, as in CuPy's pool.

Note [Trusted sizes]
Splitting freely makes almost no driver calls, and fits many jobs. It fails others, for the
reason in Note [Stranding], and no figure at hand tells which. So the pool tries it out. The
heap logs its large blocks. Once the pool has had to release a segment, a miss makes a script
of what will come from that log, and rehearses it on a copy of the heap. If it all fits, the
script's sizes are trusted: they cut any hole, in cache hits too. Each later miss may grant or
withdraw that. Other sizes, such as those of a new phase, still get segments of their own.
"""

from cupy_pools._backings.split_policy import MissHistory, Room, headroom_of
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.heap.forecast import Past, Script
from cupy_pools._native.heap.heap import Heap
from cupy_pools._native.heap.rehearsal import Rehearsal, trust
from cupy_pools._native.heap.request import Request

# A job repeats itself once so many events, or a whole period, have come again. A run of
# equal events is weak evidence, so they must also have changed a few times.
_EVENTS_OF_A_REPEAT = 32
_TURNS_OF_A_REPEAT = 8

_PERIODS_AHEAD = 3  # so that trust is withdrawn while the job still fits
_EVENTS_AHEAD = 8192  # beyond the first period

# For a job that does not repeat, the past is only a sample of what will come.
_RELEASES_BEFORE_GUESSING = 32
_MARGIN_DIVISOR = 6  # of the capacity

_WORK_PER_MISS = 4096  # events; a fraction of the time that the driver takes


class Trust:
    def __init__(self) -> None:
        self._work_left = 0  # for which later misses and allocations have yet to make up
        self._allocations = 0

    def reconsider(
        self, core: DeviceCore, request: Request, room: Room, history: MissHistory
    ) -> None:
        paid = _WORK_PER_MISS + core.allocations - self._allocations
        self._work_left, self._allocations = max(self._work_left - paid, 0), core.allocations
        if self._work_left or room.live + request.size > room.capacity:
            return
        past = Past(request)
        self._work_left += past.count
        script = None
        if _repeats(past):
            script = self._rehearse_loop(core.heap, past, room)
        elif history.is_steady(room, _RELEASES_BEFORE_GUESSING):
            script = self._rehearse_past(core.heap, past, room)
        trust(core.heap, script)

    def _rehearse_loop(self, heap: Heap, past: Past, room: Room) -> Script | None:
        """Its survivors stay out of split segments, unless only those have room for them."""
        script = past.continued(min(_PERIODS_AHEAD, 1 + _EVENTS_AHEAD // past.period))
        while True:
            rehearsal = self._rehearse(heap, script, room, margin=0)
            # A loop whose survivors would fill the card will end before they do.
            ends = rehearsal.is_hopeless and rehearsal.steps_done >= past.period
            if ends or rehearsal.steps_done == script.count:
                return script
            if not script.trust_survivors():
                return None

    def _rehearse_past(self, heap: Heap, past: Past, room: Room) -> Script | None:
        margin = room.capacity // _MARGIN_DIVISOR
        if room.peak + margin > room.capacity:
            return None
        script = past.mirrored()
        fits = self._rehearse(heap, script, room, margin).steps_done == script.count
        return script if fits else None

    def _rehearse(self, heap: Heap, script: Script, room: Room, margin: int) -> Rehearsal:
        rehearsal = Rehearsal(heap, script, room.obtainable - margin, headroom_to_leave(room))
        self._work_left += rehearsal.work
        return rehearsal


def headroom_to_leave(room: Room) -> int:
    """Return the part of the card's headroom that a limit does not leave anyway."""
    return max(headroom_of(room) - (room.driver_free - room.obtainable), 0)


def _repeats(past: Past) -> bool:
    is_long = past.repeated >= min(past.period, _EVENTS_OF_A_REPEAT)
    return is_long and past.turns >= _TURNS_OF_A_REPEAT
