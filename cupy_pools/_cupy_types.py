"""Our subclasses of CuPy's public types."""

from typing import Any

from cupy.cuda import memory

from cupy_pools._native.cupy_front import Lease


class OutOfMemoryError(memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's error, with a text that says where the memory is."""

    def __init__(self, size: int, total: int, limit: int, details: str) -> None:
        super().__init__(size, total, limit)
        self._arguments = (size, total, limit, details)
        self.args = (f"{self}\n{details}",)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self.__dict__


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
