"""The pool for ordinary host memory, and NumPy on top of it."""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cupy_pools._native import numpy_handler
from cupy_pools._native.host_front import HostFront
from cupy_pools._native.streams import Streams
from cupy_pools._options import explains_keywords
from cupy_pools._pool import Pool
from cupy_pools._sizes import SizeLike
from cupy_pools._sources import HostSource


class HostMemoryPool(Pool, HostFront):
    """A pool of pageable host memory, which needs neither CuPy nor a GPU.

    The options are those of `MemoryPool`; a percentage is of the machine's memory.
    """

    _kind = "host"

    @explains_keywords
    def __init__(
        self,
        *,
        limit: SizeLike | None = None,
        reserve: SizeLike = 0,
        growth: SizeLike | None = None,
        max_idle: SizeLike | None = "auto",
    ) -> None:
        super().__init__(limit, reserve, growth, max_idle)

    def _connect(self) -> Streams:
        return Streams(None)

    def _make_source(self, streams: Streams, device: int) -> HostSource:
        return HostSource()

    def free_all_blocks(self, stream: Any = None) -> None:
        """Release the segments in which nothing lives. Host memory belongs to no stream."""
        super().free_all_blocks()

    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float
    ) -> NDArray[Any]:
        """Return an uninitialised array, whose memory returns when its last view dies."""
        element = np.dtype(dtype)
        if element.hasobject:
            raise TypeError(f"dtype={element} holds objects: expected a plain data type")
        lengths = _parse_shape(shape)
        buffer: Any = self.malloc(math.prod(lengths) * element.itemsize)
        return np.ndarray(lengths, element, buffer)


def _parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if np.ndim(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"shape={shape!r} is not an integer or a sequence of them") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape={shape!r} is negative: expected lengths of 0 or more")
    return lengths


@contextlib.contextmanager
def numpy_allocator(pool: HostMemoryPool) -> Iterator[HostMemoryPool]:
    """Have NumPy allocate from `pool` in this thread or task. Arrays may outlive it."""
    if not isinstance(pool, HostMemoryPool):
        raise TypeError(f"pool={pool!r} is not host memory: expected a HostMemoryPool")
    previous = numpy_handler.swap_handler(numpy_handler.make_handler(pool))
    try:
        yield pool
    finally:
        numpy_handler.swap_handler(previous)
