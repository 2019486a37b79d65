"""A driver that needs CuPy alone. Importing this imports CuPy, but makes no CUDA call."""

import time
from typing import Any

import cupy
from cupy.cuda import memory_hook, runtime
from cupy_backends.cuda.stream import get_default_stream_ptr

from cupy_pools._driver.contexts import on_device
from cupy_pools._driver.current_streams import find_stream_table
from cupy_pools._driver.interface import (
    Captures,
    Copies,
    Event,
    Ipc,
    Memory,
    MemoryLocation,
    Scanner,
    VirtualMemory,
)
from cupy_pools._driver.scanner import KernelScanner
from cupy_pools._native.driver.errors import CUDA_OUT_OF_MEMORY
from cupy_pools._native.driver.runtime_calls import RuntimeCalls
from cupy_pools._native.driver.stream_hooks import watch_streams
from cupy_pools._native.driver.streams import Streams

_INTEGRATED, _NUMA_CONFIG, _NUMA_ID = 18, 130, 131  # of cudaDeviceAttr
_IS_NUMA_NODE = 1  # of cudaDeviceNumaConfig

_in_frees = RuntimeCalls(runtime)


class RuntimeIpc:
    """All of `Ipc` but `allocation_base`, which CuPy does not wrap."""

    ipc_handle = staticmethod(runtime.ipcGetMemHandle)
    ipc_open = staticmethod(runtime.ipcOpenMemHandle)
    ipc_close = staticmethod(runtime.ipcCloseMemHandle)


class RuntimeDriver:
    """Implements `Driver`, without its optional parts."""

    stream_type: type = cupy.cuda.Stream
    null = cupy.cuda.Stream.null
    ptds = cupy.cuda.Stream.ptds
    granularity = 2 << 20
    captures: Captures | None = None
    ipc: Ipc | None = None
    copies: Copies | None = None
    clock = staticmethod(time.perf_counter)
    device_count = staticmethod(runtime.getDeviceCount)
    current_device = staticmethod(runtime.getDevice)
    push_device = staticmethod(_in_frees.push_device)
    pop_device = staticmethod(_in_frees.pop_device)
    is_capturing = staticmethod(_in_frees.is_capturing)
    current_stream = staticmethod(cupy.cuda.get_current_stream)
    # CuPy 14 added the first, and warns of the second.
    wrap_stream = staticmethod(
        getattr(cupy.cuda.Stream, "from_external", None) or cupy.cuda.ExternalStream
    )
    stream_table = staticmethod(find_stream_table)
    memory_hooks = staticmethod(memory_hook.get_memory_hooks)
    pci_bus_id = staticmethod(runtime.deviceGetPCIBusId)
    host_register = staticmethod(runtime.hostRegister)
    host_unregister = staticmethod(runtime.hostUnregister)
    host_alloc = staticmethod(runtime.hostAlloc)
    free_host = staticmethod(runtime.freeHost)

    def __init__(self) -> None:
        self._behind_legacy: dict[int, Any] = {}
        self.null_is_per_thread = get_default_stream_ptr() == runtime.streamPerThread
        self._scanners: dict[int, Scanner] = {}
        self._used_devices: set[int] = set()
        self.entry_points = self._find_entry_points()
        self.streams = Streams(self)  # without a GPU, this raises CuPy's own error

    def _find_entry_points(self) -> dict[str, object]:
        return {"current_device": c_functions(cupy.cuda.device).get("get_device_id")}

    def watch_cupys_streams(self) -> None:
        watch_streams(self.stream_type, cupy.cuda.ExternalStream, self.streams)

    def ensure_context(self) -> None:
        self.free_memory()

    def total_memory(self) -> int:
        return int(runtime.memGetInfo()[1])

    def free_memory(self) -> int:
        self._used_devices.add(runtime.getDevice())
        return int(runtime.memGetInfo()[0])

    def memory_location(self, device: int) -> MemoryLocation:
        is_node = _attribute(_NUMA_CONFIG, device) == _IS_NUMA_NODE
        node = _attribute(_NUMA_ID, device) if is_node else None
        return MemoryLocation(bool(_attribute(_INTEGRATED, device)), node)

    def malloc(self, nbytes: int) -> Memory:
        memory: Memory = cupy.cuda.Memory(nbytes)
        return memory

    def virtual_memory(self, device: int) -> VirtualMemory | None:
        return None

    def scanner(self, device: int) -> Scanner:
        return self._scanners.setdefault(device, KernelScanner(self, device))

    def barrier(self, device: int) -> None:
        # A device synchronise would destroy a capture in any thread, and nothing tells
        # whether there is one. Freeing waits just as long, and captures survive it.
        with on_device(self, device):
            try:
                address = runtime.malloc(1)
            except runtime.CUDARuntimeError as error:
                if error.status != CUDA_OUT_OF_MEMORY:
                    raise
                runtime.freeHost(runtime.hostAlloc(1, 0))
            else:
                runtime.free(address)

    def active_devices(self) -> list[int]:
        # The runtime cannot tell where there is a context without making one.
        return sorted({runtime.getDevice(), *self._used_devices})

    def stream_id(self, stream: int) -> int:
        return 0

    def stream_is_idle(self, stream: int) -> bool:
        return bool(runtime.streamQuery(stream) == 0)

    def record_event(self, device: int, stream: int) -> Event:
        if self.current_device() == device:  # as it mostly is, and `with` is slow
            return _record_here(stream)
        with on_device(self, device):
            return _record_here(stream)

    def record_legacy_event(self, device: int) -> Event:
        # An event on the legacy stream destroys a blocking stream's capture, and makes
        # all blocking streams wait for each other. A blocking stream of our own runs
        # behind the legacy stream, with neither effect.
        if device not in self._behind_legacy:
            with on_device(self, device):
                self._behind_legacy.setdefault(device, cupy.cuda.Stream())
        return self.record_event(device, self._behind_legacy[device].ptr)

    def wait_event(self, stream: int, event: Any) -> None:
        runtime.streamWaitEvent(stream, event.ptr)


_started: dict[None, RuntimeDriver] = {}


def only_driver(kind: type[RuntimeDriver]) -> RuntimeDriver:
    """Return the process's one driver. The first call makes it, which starts the runtime."""
    if not _started:
        driver = kind()
        # setdefault picks one winner among threads, without a lock for a fork to catch.
        if _started.setdefault(None, driver) is driver:
            driver.watch_cupys_streams()
    return _started[None]


def c_functions(module: object) -> dict[str, object]:
    return getattr(module, "__pyx_capi__", {})


def _record_here(stream: int) -> Event:
    event = cupy.cuda.Event(disable_timing=True)
    runtime.eventRecord(event.ptr, stream)
    recorded: Event = event
    return recorded


def _attribute(attribute: int, device: int) -> int:
    try:
        return int(runtime.deviceGetAttribute(attribute, device))
    except runtime.CUDARuntimeError:  # an older driver does not know it; CuPy clears the error
        return 0
