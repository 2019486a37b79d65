"""Out-of-memory errors that survive pickling, even into a process without CuPy."""

import importlib
from typing import Any


class Portable:
    """Pickles as its text and figures, so that unpickling asks nothing of CuPy or CUDA."""

    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self).__name__, self.args), self.__dict__


class OutOfMemoryError(Portable, MemoryError):
    """Stands in for its namesake in `_cupy_types` where CuPy is missing."""


class OutOfPinnedMemoryError(Portable, RuntimeError):
    """Likewise."""


def _rebuild(name: str, args: tuple[object, ...]) -> BaseException:
    try:
        home = vars(importlib.import_module("cupy_pools._cupy_types"))
    except ImportError:
        home = globals()
    error: BaseException = home[name].__new__(home[name])
    error.args = args
    return error
