"""Where segments come from. A source has no policy."""

import errno
import os
from collections.abc import Callable
from typing import Any, Protocol

from cupy_pools._driver import CUDA_OUT_OF_MEMORY, Driver, Memory
from cupy_pools._native import system
from cupy_pools._sizes import format_size


class Source(Protocol):
    is_idle: bool
    """Whether no kernel can be using a new segment, or one that has been released."""

    def acquire(self, nbytes: int) -> Memory | None:
        """Return a segment, or None if memory has run out."""

    def capacity(self) -> int:
        """Return what a percentage refers to."""

    def flush_other_caches(self) -> None: ...

    def out_of_memory(
        self, size: int, reserved: int, limit: int, details: str
    ) -> Exception: ...


class HostSource:
    is_idle = True

    def acquire(self, nbytes: int) -> Memory | None:
        try:
            return system.Mapping(nbytes)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            return None

    def capacity(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def flush_other_caches(self) -> None:
        """Host memory has none."""

    def out_of_memory(self, size: int, reserved: int, limit: int, details: str) -> Exception:
        return MemoryError(f"Out of host memory allocating {size:,} bytes.\n{details}")


class DeviceSource:
    """The driver, or any CuPy allocator, on one device."""

    def __init__(
        self,
        driver: Driver,
        device: int,
        allocator: Callable[[int], Memory] | None,
        flushes: list[Callable[[], object]],
    ) -> None:
        self._driver = driver
        self._device = device
        self._allocate = driver.malloc if allocator is None else allocator
        self._flushes = flushes
        # An upstream allocator may be a pool itself, whose memory is in stream order.
        self.is_idle = allocator is None

    def acquire(self, nbytes: int) -> Memory | None:
        hooks = list(self._driver.memory_hooks().values())
        for hook in hooks:
            hook.alloc_preprocess(device_id=self._device, mem_size=nbytes)
        memory = None
        try:
            memory = self._allocate(nbytes)
        except Exception as error:
            status = getattr(error, "status", None)
            if not isinstance(error, MemoryError) and status != CUDA_OUT_OF_MEMORY:
                raise
        finally:
            address = 0 if memory is None else memory.ptr
            for hook in hooks:
                hook.alloc_postprocess(device_id=self._device, mem_size=nbytes, mem_ptr=address)
        return memory

    def capacity(self) -> int:
        return self._driver.streams.call_relaxed(self._driver.total_memory)

    def flush_other_caches(self) -> None:
        for flush in list(self._flushes):
            self._driver.streams.call_relaxed(flush)

    def out_of_memory(self, size: int, reserved: int, limit: int, details: str) -> Exception:
        from cupy_pools._cupy_types import OutOfMemoryError

        driver_free = format_size(self._driver.free_memory())
        details = f"GPU {self._device}: driver-free {driver_free}, {details}"
        error: Exception = OutOfMemoryError(size, reserved, limit, details)
        return error

    def describe(self, segment: Any, name: str) -> Any:
        """Return `identity`, `prefetch` or `advise` for a block of this segment."""
        memory = getattr(segment, "mem", segment)
        if name != "identity":
            if not hasattr(memory, name):
                raise AttributeError(f"only managed and system memory has {name!r}")
            return getattr(memory, name)
        if self.is_idle or memory is None:
            return "Memory"
        cupy_types = [
            base.__name__
            for base in type(memory).__mro__
            if base.__module__ == "cupy.cuda.memory" and base.__name__ != "BaseMemory"
        ]
        return getattr(memory, "identity", cupy_types[0] if cupy_types else "<unknown>")
