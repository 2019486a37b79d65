"""What the parts of a simulated GPU share: clocks, capacity, faults and violations."""

import collections
import itertools
import os
import threading
from collections.abc import Callable, Container
from typing import Any

from cupy_pools._simulator.happens_before import Clock, OrderChecker, Timeline, covers, merge

GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = range(3)
LEGACY_HANDLE, EXPLICIT_LEGACY_HANDLE, PER_THREAD_HANDLE = range(3)

# What a capture in global or thread-local mode forbids, unless the thread is relaxed.
_UNSAFE_CALLS = {
    *("malloc", "free", "barrier", "event_done", "await_event", "stream_is_idle"),
    *(
        "reserve_addresses",
        "free_addresses",
        "create",
        "create_on_host",
        "release",
        "map",
        "unmap",
    ),
    *("host_register", "host_unregister", "host_alloc", "free_host"),
    *("ipc_handle", "ipc_open", "ipc_close", "export_descriptor", "import_descriptor"),
}


class SimulatedFault(RuntimeError):
    """An injected failure of a driver call."""


class _ThreadState(threading.local):
    """It has no `__init__`, in the middle of which a finalizer's free could arrive."""

    device = 0
    mode = GLOBAL_MODE
    has_context = False

    def table(self, name: str) -> dict[Any, Any]:
        table: dict[Any, Any] = vars(self).setdefault(name, {})
        return table


class GpuState:
    """Queued work completes only when a test says so.

    Attributes:
        violations: Every break of CUDA's rules, and all memory reused without order.
        allocated: The bytes taken on each device.
        on_host: The bytes of host pages on each NUMA node, together at most `host_capacity`.
        calls: How often each driver call has been made.
        on_call: Runs before each driver call. It may raise, or use the pool.
        on_destroy: Runs as an event or stream dies, when CuPy lets other threads run.
        on_completion: Runs when the host learns that some work is complete.
    """

    default_stream: Any

    def __init__(self, capacity: int, devices: int, granularity: int) -> None:
        self.capacity = capacity
        self.granularity = granularity
        self.allocated = [0] * devices
        self.host_capacity = 1 << 62
        self.host_nodes: Container[int] = range(1024)
        self.on_host: collections.Counter[int] = collections.Counter()
        self.has_peer_access = False
        self.violations: list[str] = []
        self.calls: collections.Counter[str] = collections.Counter()
        self.on_call: Callable[[str], object] = lambda name: None
        self.on_destroy: Callable[[], object] = lambda: None
        self.on_completion: Callable[[], object] = lambda: None
        self.checker = OrderChecker(self.violations)
        self.thread = _ThreadState()
        self.completed: Clock = {}
        self.timelines: dict[int, Timeline] = {}
        self._legacy = [Timeline(device, LEGACY_HANDLE) for device in range(devices)]
        self._per_thread: dict[int, dict[int, Timeline]] = {}
        self.all_timelines = list(self._legacy)
        self._known_to_host: Clock = {}
        self._pid = os.getpid()

    def fail(
        self, name: str, after: int = 0, error: type[BaseException] = SimulatedFault
    ) -> None:
        """Fail one call of this name, after letting `after` of them pass."""
        countdown = itertools.count(after, -1)

        def on_call(called: str) -> None:
            if called == name and next(countdown) == 0:
                raise error(f"injected failure of {name}")

        self.on_call = on_call

    def call(self, name: str) -> None:
        self.calls[name] += 1
        if os.getpid() != self._pid:
            self.violations.append(f"{name} was called in a forked child")
        if name in _UNSAFE_CALLS and self.thread.mode != RELAXED_MODE:
            graphs = self.checker.graphs
            if any(graph.timelines and graph.mode != RELAXED_MODE for graph in graphs):
                self.violations.append(f"{name} destroyed a capture that is not relaxed")
        self.on_call(name)

    def footprint(self, nbytes: int) -> int:
        """CUDA packs requests of up to half a page together, and rounds larger ones up."""
        return nbytes + (-nbytes % self.granularity if 2 * nbytes > self.granularity else 0)

    def stream_stack(self, device: int) -> list[Any]:
        stacks: dict[int, list[Any]] = self.thread.table("stacks")
        return stacks.setdefault(device, [self.default_stream])

    def current_device(self) -> int:
        return self.thread.device

    def timeline(self, handle: int, device: int | None = None) -> Timeline:
        device = self.thread.device if device is None else device
        if handle in (LEGACY_HANDLE, EXPLICIT_LEGACY_HANDLE):
            return self._legacy[device]
        if handle == PER_THREAD_HANDLE:
            # Python forgets a native thread between its calls, but CUDA does not.
            own = self._per_thread.setdefault(threading.get_native_id(), {})
            if device not in own:
                self.all_timelines.append(own.setdefault(device, Timeline(device, handle)))
            return own[device]
        if handle not in self.timelines:
            self.violations.append(f"stream {handle} was used after it was destroyed")
            return Timeline(device, handle)
        return self.timelines[handle]

    def enqueue(self, timeline: Timeline) -> None:
        merge(timeline.clock, self._known_to_host)
        if timeline.follows_legacy:
            merge(timeline.clock, self._legacy[timeline.device].clock)
        timeline.clock[timeline.id] = timeline.clock.get(timeline.id, 0) + 1

    def observe(self, clock: Clock, *, wait: bool = False) -> bool:
        """Return whether this work is complete; if so, all later work comes after it."""
        if wait:
            merge(self.completed, clock)
        done = covers(self.completed, clock)
        if done:
            merge(self._known_to_host, clock)
            self.on_completion()
        return done

    def finish_device(self, device: int) -> None:
        for timeline in list(self.all_timelines):
            if timeline.device == device:
                self.observe(timeline.clock, wait=True)

    def peers_of(self, device: int) -> list[int]:
        others = range(len(self.allocated) if self.has_peer_access else 0)
        return [other for other in others if other != device]

    def check_unused(self, start: int, end: int, fate: str) -> None:
        self.checker.check_unused(start, end, self._known_to_host, fate)
