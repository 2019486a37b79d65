"""Our subclasses of CuPy's public types."""

import re
from typing import Any

import cupy
from cupy.cuda import memory, runtime

from cupy_pools._driver import CUDA_OUT_OF_MEMORY
from cupy_pools._errors import Portable
from cupy_pools._native.cupy_front import Lease


class OutOfMemoryError(Portable, memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's error, with a text that says where the memory is."""

    def __init__(self, size: int, total: int, limit: int, details: str) -> None:
        super().__init__(size, total, limit)
        self.args = (f"{self}\n{details}",)


def sort_warning() -> str:
    """Return a line for errors that an older CuPy would print and then ignore."""
    major, minor = map(int, re.findall(r"\d+", cupy.__version__)[:2])
    if (major, minor) >= (14, 1):
        return ""
    return (
        "\nBefore 14.1, CuPy ignores this error inside a sort, and the result is wrong. "
        "Upgrade CuPy if you sort near a limit."
    )


class OutOfPinnedMemoryError(Portable, runtime.CUDARuntimeError):  # type: ignore[misc]
    """The one error on which `cupy.asarray` falls back to a pageable copy."""

    def __init__(self, details: str) -> None:
        super().__init__(CUDA_OUT_OF_MEMORY)
        self.args = (f"{self}\n{details}",)


class PooledMemory(memory.UnownedMemory):  # type: ignore[misc]
    """A block of a `cupy_pools.MemoryPool`, for a CuPy whose layout is unknown."""

    def __init__(self, ptr: int, size: int, lease: Lease, device: int) -> None:
        super().__init__(ptr, size, lease, device)
        self._lease = lease

    def free(self) -> None:
        self.ptr = 0
        self._lease.free()

    def _record_stream(self, stream: Any) -> None:
        self._lease._record_stream(stream)

    def __getattr__(self, name: str) -> Any:
        if name not in ("identity", "prefetch", "advise"):
            raise AttributeError(f"'PooledMemory' object has no attribute {name!r}")
        return self._lease._upstream(name)


def portable_pointer(ptr: int, size: int, lease: Lease, device: int) -> Any:
    return memory.MemoryPointer(PooledMemory(ptr, size, lease, device), 0)
