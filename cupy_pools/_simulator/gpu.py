"""The simulated driver: capacity, devices, streams, injected faults and CUDA's rules."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cupy_pools._driver.interface import Captures, Copies, Ipc, MemoryLocation
from cupy_pools._native.driver.stream_hooks import watch_streams
from cupy_pools._native.driver.streams import Streams
from cupy_pools._native.system.syscalls import Mapping
from cupy_pools._simulator import streams as objects
from cupy_pools._simulator.contents import Contents, SimulatedScanner
from cupy_pools._simulator.copies import SimulatedCopies
from cupy_pools._simulator.happens_before import (
    Array,
    Timeline,
    merge,
)
from cupy_pools._simulator.ipc import Sharing
from cupy_pools._simulator.state import LEGACY_HANDLE, PER_THREAD_HANDLE, GpuState
from cupy_pools._simulator.virtual_memory import SimulatedVirtualMemory
from cupy_pools._system.sharing import shared_memory


class Allocation:
    def __init__(self, gpu: GpuState, device: int, ptr: int, size: int) -> None:
        self._gpu = gpu
        self._device = device
        self.ptr = ptr
        self.size = size
        self._footprint = gpu.footprint(size)  # first: threads can switch in a call
        gpu.allocated[device] += self._footprint

    def __del__(self) -> None:
        self._gpu.allocated[self._device] -= self._footprint
        self._gpu.checker.check_release(self.ptr, self.ptr + self.size)
        self._gpu.finish_device(self._device)
        self._gpu.call("free")


class SimulatedGpu(Sharing):
    """Implements `Driver`, with whichever optional parts are asked for.

    Attributes:
        registered: The size of each pinned range of host memory, by its address.
        pin_flags: The flags of the last call that pinned memory.
        host_alloc_offset: How far from a page's start `host_alloc` puts its memory.
        location: Whether Linux manages the devices' memory.
        page_cache: The bytes that `free_memory` takes for used, although they would give way.
    """

    clock = staticmethod(float)  # its calls take no time

    def __init__(
        self,
        capacity: int = 1 << 34,
        devices: int = 1,
        *,
        per_thread_default: bool = False,
        granularity: int = 512,
        has_captures: bool = True,
        has_ipc: bool = True,
    ) -> None:
        super().__init__(capacity, devices, granularity)
        self.captures: Captures | None = self if has_captures else None
        self.ipc: Ipc | None = self if has_ipc else None
        self.registered: dict[int, int] = {}
        self.pin_flags: int | None = None
        self.host_alloc_offset = 0
        self.location = MemoryLocation()
        self.page_cache = 0
        self.contents = Contents(self)
        self.copies: Copies | None = SimulatedCopies(self, self.contents, self.registered)
        self._host_allocations: dict[int, Mapping] = {}
        self.has_virtual_memory = True
        self._virtual_memories: dict[int, SimulatedVirtualMemory] = {}
        # Only these are wrapped by the pool. The classes below them are another library's.
        self.stream_type: type = type("Stream", (objects.Stream,), {})
        self._external_type = type("ExternalStream", (objects.ExternalStream,), {})
        self.null: objects.Stream = self.stream_type(self, LEGACY_HANDLE)
        self.ptds: objects.Stream = self.stream_type(self, PER_THREAD_HANDLE)
        self.null_is_per_thread = per_thread_default
        self.default_stream = self.ptds if per_thread_default else self.null
        self._active_devices = {0}
        self.entry_points: dict[str, object] = {}
        self.streams = Streams(self)
        watch_streams(self.stream_type, self._external_type, self.streams)

    # What a program does.

    def stream(self) -> objects.Stream:
        stream: objects.Stream = self.stream_type(self)
        return stream

    @contextlib.contextmanager
    def device(self, device: int) -> Iterator[None]:
        previous, self.thread.device = self.thread.device, device
        self._active_devices.add(device)
        try:
            yield
        finally:
            self.thread.device = previous

    def array(self, start: int, size: int) -> Array:
        """Describe memory just allocated on the current stream, for `touch`."""
        timeline = self._active_timeline()
        thread_part = timeline.id if timeline.handle == PER_THREAD_HANDLE else 0
        birth = None if timeline.capture is None else (timeline.capture, timeline)
        extents = [(start, start + size)]
        for memory in list(self._virtual_memories.values()):
            if memory.owns(start):
                extents = sorted(memory.behind(start, start + size))
        home = (timeline.device, timeline.handle, thread_part)
        array = Array(start, start + size, home, birth, tuple(extents))
        self.checker.check_against_graphs(array)
        return array

    def touch(self, array: Array, *, announced: bool = True) -> None:
        """Queue, or capture, a kernel that uses the array on the current stream."""
        timeline = self._active_timeline()
        for memory in list(self._virtual_memories.values()):
            memory.check_use(array.start, array.end)
        if timeline.capture is not None:
            timeline.capture.arrays.append(array)
        else:
            self.enqueue(timeline)
            self.checker.touch(array, timeline, announced=announced)

    def store(self, start: int, size: int, byte: int) -> None:
        """Queue a kernel that sets these bytes, whoever owns them, on the current stream."""
        self.contents.queue(
            self._active_timeline(), lambda: self.contents.fill(start, size, byte)
        )

    def write(self, start: int, size: int) -> None:
        """Have the host overwrite its memory, which no queued copy may still be using."""
        self.check_unused(start, start + size, "overwritten")

    # How the device works.

    def active_stream(self, device: int) -> objects.ExternalStream:
        current: dict[int, objects.ExternalStream] = self.thread.table("current")
        return current.get(device, self.default_stream)

    def _active_timeline(self) -> Timeline:
        stream = self.active_stream(self.thread.device)
        return (
            self.ptds if stream is self.null and self.null_is_per_thread else stream
        ).timeline

    def _outside_capture(self, name: str, handle: int) -> Timeline:
        self.call(name)
        timeline = self.timeline(handle)
        if timeline.capture is not None:
            self.violations.append(f"{name} destroyed the capture on stream {handle}")
        return timeline

    # The driver, as the pool sees it.

    def device_count(self) -> int:
        return len(self.allocated)

    def push_device(self, device: int) -> None:
        self.call("push_device")
        self.thread.table("pushed").setdefault(None, []).append(self.thread.device)
        self.thread.device = device
        self._active_devices.add(device)

    def pop_device(self) -> None:
        self.thread.device = self.thread.table("pushed")[None].pop()

    def ensure_context(self) -> None:
        self.call("ensure_context")
        self.thread.has_context = True

    def total_memory(self) -> int:
        self.call("total_memory")
        return self.capacity

    def free_memory(self) -> int:
        self.call("free_memory")
        return max(self.capacity - self.allocated[self.thread.device] - self.page_cache, 0)

    def memory_location(self, device: int) -> MemoryLocation:
        return self.location

    def malloc(self, nbytes: int) -> Allocation:
        self.call("malloc")
        device = self.thread.device
        if self.allocated[device] + self.footprint(nbytes) > self.capacity:
            raise MemoryError("the simulated device is full")
        return Allocation(self, device, self.new_address(), nbytes)

    def virtual_memory(self, device: int) -> SimulatedVirtualMemory | None:
        if not self.has_virtual_memory:
            return None
        return self._virtual_memories.setdefault(device, SimulatedVirtualMemory(self, device))

    def scanner(self, device: int) -> SimulatedScanner:
        return SimulatedScanner(self, self.contents, device, self._active_timeline)

    def barrier(self, device: int) -> None:
        self.finish_device(device)
        self.call("barrier")  # last, so that `on_call` acts as a thread that runs meanwhile

    def active_devices(self) -> list[int]:
        self.call("active_devices")
        return sorted(self._active_devices)

    def pci_bus_id(self, device: int) -> str:
        self.call("pci_bus_id")
        return f"FFFF:{device:02X}:00.0"

    def host_register(self, address: int, nbytes: int, flags: int) -> None:
        self.call("host_register")
        for start, size in list(self.registered.items()):
            if start < address + nbytes and address < start + size:
                self.violations.append(f"{start:#x} was unmapped or registered twice")
        self.registered[address] = nbytes
        self.pin_flags = flags

    def host_unregister(self, address: int) -> None:
        self.call("host_unregister")
        self._unpin(address)

    def host_alloc(self, nbytes: int, flags: int) -> int:
        self.call("host_alloc")
        # The driver's pages are a shared mapping, which a fork does not copy.
        mapping = shared_memory.map_nameless(self.host_alloc_offset + nbytes)
        address = mapping.ptr + self.host_alloc_offset
        self._host_allocations[address] = mapping
        self.registered[address] = nbytes
        self.pin_flags = flags
        return address

    def free_host(self, address: int) -> None:
        self.call("free_host")
        self._unpin(address)
        del self._host_allocations[address]

    def _unpin(self, address: int) -> None:
        end = address + self.registered.pop(address)
        self.checker.check_release(address, end)
        self.check_unused(address, end, "unpinned")

    def memory_hooks(self) -> dict[str, Any]:
        return self.thread.table("hooks")

    def current_stream(self, device: int) -> objects.ExternalStream:
        return self.active_stream(device)

    def wrap_stream(self, handle: int) -> objects.ExternalStream:
        stream: objects.ExternalStream = self._external_type(self, int(handle))
        return stream

    def stream_table(self, device: int, count: int) -> None:
        return None

    def is_capturing(self, stream: int) -> bool:
        self.calls["is_capturing"] += 1
        return self.timeline(stream).capture is not None

    def capture_id(self, stream: int) -> int | None:
        self.call("capture_id")
        capture = self.timeline(stream).capture
        return None if capture is None else capture.id

    def graph_lifetime(self, stream: int) -> objects.Lifetime:
        self.call("graph_lifetime")
        capture = self.timeline(stream).capture
        if capture is None:
            raise RuntimeError("the stream is not capturing")
        return objects.Lifetime(self, capture)

    def swap_capture_mode(self, mode: int) -> int:
        previous, self.thread.mode = self.thread.mode, mode
        return previous

    def stream_id(self, stream: int) -> int:
        return self._outside_capture("stream_id", stream).id

    def stream_is_idle(self, stream: int) -> bool:
        return self.observe(self._outside_capture("stream_is_idle", stream).clock)

    def record_event(self, device: int, stream: int) -> objects.Event:
        self.call("record_event")
        timeline = self.timeline(stream, device)
        if timeline.device != device:
            self.violations.append(f"stream {stream} was given an event of device {device}")
            raise RuntimeError("cudaErrorInvalidResourceHandle: invalid resource handle")
        return objects.Event(self, timeline.clock, captured=timeline.capture is not None)

    def record_legacy_event(self, device: int) -> objects.Event:
        return self.record_event(device, LEGACY_HANDLE)

    def wait_event(self, stream: int, event: objects.Event) -> None:
        merge(self._outside_capture("wait_event", stream).clock, event.clock)
