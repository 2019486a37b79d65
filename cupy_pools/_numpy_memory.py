"""Where NumPy's arrays come from, in this thread or task."""

import contextlib
from collections.abc import Iterator

from cupy_pools._native.numpy_handler import swap_handler


@contextlib.contextmanager
def numpy_handler(handler: object) -> Iterator[None]:
    """None is NumPy's own, which a pool's own arrays need: it cannot grow out of itself."""
    previous = swap_handler(handler)
    try:
        yield
    finally:
        swap_handler(previous)
