"""Caches of device memory that can be rebuilt, and so give way before a request fails."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from cupy_pools._native.core.device import DeviceCore
from cupy_pools._pools.kept_alive import bytes_kept_only_by

FFT_PLANS, PYTORCH = "CuPy's FFT plan cache", "PyTorch's cache"


def cached_plans() -> Iterator[tuple[object, Any]]:
    """Yield the key and the plan of each in this thread's cache for the current device."""
    if (module := sys.modules.get("cupy.fft._cache")) is not None:
        # A simulated device is unknown to CUDA, and has no plans.
        with contextlib.suppress(RuntimeError):
            yield from [(key, node.plan) for key, node in module.get_plan_cache()]


def bytes_of_plans(core: DeviceCore) -> int:
    return bytes_kept_only_by((plan for _key, plan in cached_plans()), core)


def drop_plans(core: DeviceCore) -> int:
    """Return the bytes. Another thread's cache is left alone, since it may be in use."""
    # A graph needs cuFFT's tables as well as the work area, and nothing tells which plans it
    # has. One whose work area is not ours may have been captured before the pool looked.
    if core.may_have_captured():
        return 0
    keys = [key for key, plan in cached_plans() if plan.gpus is None]
    sizes = {
        key: bytes_kept_only_by((plan for its, plan in cached_plans() if its == key), core)
        for key in keys
    }
    if any(sizes.values()):
        core.streams.driver.barrier(core.device)  # a plan may have run on any stream
        cache = sys.modules["cupy.fft._cache"].get_plan_cache()
        for key in filter(sizes.get, keys):
            with contextlib.suppress(KeyError):  # a finalizer has dropped it
                del cache[key]
    return sum(sizes.values())


def started_pytorch() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def bytes_of_pytorch(core: DeviceCore) -> int:
    if (cuda := started_pytorch()) is not None:
        with contextlib.suppress(RuntimeError):  # a plugged-in allocator keeps no figures
            return int(cuda.memory_reserved(core.device))
    return 0


def flush_pytorch(core: DeviceCore) -> int:
    """Return the bytes."""
    held, cuda = bytes_of_pytorch(core), started_pytorch()
    if not held or core.is_capturing() or cuda.is_current_stream_capturing():
        return 0
    with contextlib.suppress(RuntimeError):  # it may refuse beside another thread's capture
        cuda.empty_cache()
    return max(held - bytes_of_pytorch(core), 0)
