"""The simulated link. Its copies move real bytes between host addresses, as they complete."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from cupy_pools._simulator.contents import Contents
from cupy_pools._simulator.happens_before import Clock
from cupy_pools._simulator.state import LEGACY_HANDLE, GpuState, SimulatedFault

_NOT_READY, _UNKNOWN = 600, 999


class SimulatedCopies:
    """Implements `Copies`. A `SimulatedFault` becomes the driver's status.

    Attributes:
        managed: Addresses that are neither pageable nor the device's.
        events: The clock of each event that has not been destroyed.
    """

    def __init__(self, gpu: GpuState, contents: Contents, pinned: Mapping[int, int]) -> None:
        self._gpu, self._contents, self._pinned = gpu, contents, pinned
        self.managed: set[int] = set()
        self.events: dict[int, Clock] = {}
        self._handles = itertools.count(1)

    @functools.cached_property
    def _callbacks(self) -> list[Any]:
        copy = (c_size_t, c_size_t, c_size_t, c_size_t)
        return [
            self._callback("to_device", self._to_device, *copy),
            self._callback("to_host", self._to_host, *copy),
            self._callback("create_event", self._create_event, POINTER(c_size_t), c_uint),
            self._callback("record_event", self._record_event, c_size_t, c_size_t),
            self._callback("event_done", functools.partial(self._look, False), c_size_t),
            self._callback("await_event", functools.partial(self._look, True), c_size_t),
            self._callback("destroy_event", self._destroy_event, c_size_t),
        ]

    @property
    def functions(self) -> list[int]:
        return [ctypes.cast(callback, c_void_p).value or 0 for callback in self._callbacks]

    def _callback(self, name: str, function: Callable[..., int | None], *types: Any) -> Any:
        def call(*arguments: Any) -> int:
            try:
                self._gpu.call(name)
            except SimulatedFault:
                return _UNKNOWN
            return function(*arguments) or 0

        return CFUNCTYPE(c_int, *types)(call)

    def _is_pinned(self, address: int, nbytes: int) -> bool:
        ranges = list(self._pinned.items())
        return any(start <= address <= start + size - nbytes for start, size in ranges)

    def is_pageable(self, address: int) -> bool:
        return address not in self.managed and not self._is_pinned(address, 1)

    def is_on_device(self, address: int) -> bool:
        return address not in self.managed

    def may_copy(self, stream: int) -> bool:
        timeline = self._gpu.timeline(stream)
        if timeline.handle == LEGACY_HANDLE:
            return not any(graph.timelines for graph in self._gpu.checker.graphs)
        return timeline.capture is None

    def _to_device(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._queue(target, source, nbytes, stream, staged=source)

    def _to_host(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._queue(target, source, nbytes, stream, staged=target)

    def _queue(self, target: int, source: int, nbytes: int, stream: int, staged: int) -> None:
        if not self._is_pinned(staged, nbytes):
            self._gpu.violations.append(f"{nbytes} bytes at {staged:#x} are not all pinned")
        if not self.may_copy(stream):
            self._gpu.violations.append("a copy joined or destroyed a capture")

        def copy() -> None:
            ctypes.memmove(target, source, nbytes)

        self._gpu.on_completion = self._contents.catch_up
        self._contents.queue(self._gpu.timeline(stream), copy)

    def _create_event(self, place: Any, flags: int) -> None:
        place[0] = next(self._handles)
        self.events[place[0]] = {}

    def _record_event(self, event: int, stream: int) -> None:
        self.events[event] = dict(self._gpu.timeline(stream).clock)

    def _look(self, wait: bool, event: int) -> int:
        return 0 if self._gpu.observe(self.events[event], wait=wait) else _NOT_READY

    def _destroy_event(self, event: int) -> None:
        del self.events[event]
