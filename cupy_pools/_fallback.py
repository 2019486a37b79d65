"""Whether there is a GPU, and the host pool that stands in where there is none."""

from collections.abc import Mapping
from typing import Any

from cupy_pools._dependencies import import_cupy
from cupy_pools._host_pool import HostMemoryPool

_DEVICE_ONLY = ("allocator", "backing", "protect_graphs")


def why_no_gpu() -> str | None:
    """Return None if there is one. Starts CUDA, but creates no context."""
    try:
        cupy = import_cupy()
    except ImportError as error:
        return "CuPy is not installed" if error.name == "cupy" else "CuPy does not load"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no device"
    except RuntimeError as error:
        return str(error).split(":")[0]


def host_pool_like(options: Mapping[str, Any]) -> HostMemoryPool:
    """Make a host pool from the keywords of a `MemoryPool`."""
    return HostMemoryPool(**{name: options[name] for name in options.keys() - _DEVICE_ONLY})
