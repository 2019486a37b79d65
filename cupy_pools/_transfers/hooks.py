"""Puts our entry points in the place of CuPy's, and takes them out again."""

import functools
import re
from typing import Any

from cupy_pools._base.optional_packages import import_cupy
from cupy_pools._base.output import warn
from cupy_pools._native.transfers import entry_points
from cupy_pools._pools.pinned import PinnedMemoryPool
from cupy_pools._transfers.arrays import LEAST_BYTES, Transfers

_PARAMETERS = {
    "array": ["obj", "dtype", "copy", "order", "subok", "ndmin", "blocking"],
    "get": ["self", "stream", "order", "out", "blocking"],
    "set": ["self", "arr", "stream"],
}

_in_use: Transfers | None = None


def stage_through(pool: PinnedMemoryPool | None) -> None:
    """None leaves transfers to CuPy."""
    global _in_use
    if pool is (None if _in_use is None else _in_use.pool):
        return
    if (originals := _find_originals()) is None:
        return
    previous, _in_use = _in_use, None if pool is None else Transfers(pool, originals["get"])
    entry_points.use(_in_use)
    for name, original in originals.items():
        owner, ours = _owner_of(name), getattr(entry_points, name)
        # Whoever has wrapped one of them since then keeps the place.
        if getattr(owner, name) is (ours if pool is None else original):
            setattr(owner, name, original if pool is None else ours)
    if previous is not None:
        previous.close()


def _owner_of(name: str) -> Any:
    """`array`, `asarray` and `asanyarray` look up `_core.array` at each call."""
    cupy: Any = import_cupy()
    return cupy._core if name == "array" else cupy.ndarray


@functools.cache
def _find_originals() -> dict[str, Any] | None:
    cupy: Any = import_cupy()
    originals = {name: getattr(_owner_of(name), name, None) for name in _PARAMETERS}
    unknown = [name for name in originals if _parameters(originals[name]) != _PARAMETERS[name]]
    if not hasattr(getattr(cupy._core, "syncdetect", None), "_declare_synchronize"):
        unknown.append("syncdetect")
    if not hasattr(cupy.cuda.pinned_memory, "_add_to_watch_list"):
        unknown.append("pinned_memory")
    if unknown:
        warn(f"transfers are left to CuPy, whose `{unknown[0]}` is not as expected")
        return None
    entry_points.connect(**originals, least=LEAST_BYTES)
    for name, original in originals.items():
        ours = getattr(entry_points, name)
        ours.__doc__ = original.__doc__
        if name != "array":  # by which they pickle
            ours.__module__, ours.__qualname__ = "cupy", f"ndarray.{name}"
    return originals


def _parameters(function: object) -> list[str]:
    """CuPy's compiled functions give theirs only at the head of the docstring."""
    head = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    return re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", head[1]) if head else []
