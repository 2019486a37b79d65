"""Which calls of `array`, `get` and `set` are staged. For any other, NotImplemented.

Nothing here raises for a wrong argument: CuPy's own code gets the call, and has its say.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupy_pools._base.optional_packages import import_cupy
from cupy_pools._base.sizes import MIB
from cupy_pools._driver.contexts import on_device
from cupy_pools._pools.device import MemoryPool
from cupy_pools._pools.pinned import PinnedMemoryPool
from cupy_pools._transfers.results import ALWAYS_NEW_PAGES, Results
from cupy_pools._transfers.staging import Staging

LEAST_BYTES = 8 * MIB  # below it, a thread that wakes late can cost more than it saves
_PLAIN_TYPES = (np.ndarray, np.memmap)
_PLAIN_DTYPES = "?bhilqBHILQefdFD"


class Transfers:
    def __init__(self, pool: PinnedMemoryPool, cupys_get: Callable[..., Any]) -> None:
        self.pool = pool
        self._cupy: Any = import_cupy()
        self._cupys_get = cupys_get
        self._managed_allocator = 0  # its id, so as not to keep its memory alive
        self._results = pool._traffic.results = Results()

    @functools.cached_property
    def _staging(self) -> Staging | None:
        """Made at the first large transfer, since it starts CUDA."""
        shares_memory = int(os.environ.get("CUPY_ENABLE_UMP", "0"))  # so it copies nothing
        if shares_memory or not self.pool._suits_staging():
            return None
        driver = self.pool._connect().driver
        return None if driver is None or driver.copies is None else Staging(self.pool, driver)

    def close(self) -> None:
        self._results.close()

    def array(
        self, source: Any, dtype: Any, copy: Any, order: Any, subok: Any, ndmin: Any, wait: Any
    ) -> Any:
        if (staging := self._staging) is None or staging.threads.is_alone():
            return NotImplemented
        forbids_copy = copy is False and not self._cupy.__version__.startswith("13.")
        has_shape = type(ndmin) is int and 0 <= ndmin <= source.ndim
        is_plain = _is_plain(source) and _names(dtype, source.dtype) and has_shape
        if not is_plain or forbids_copy or not _are_switches(copy, subok, wait) or subok:
            return NotImplemented
        order = _upper("K" if order is None else order)
        if order in ("K", "A"):
            order = "F" if source.flags.fnc else "C"
        if not _lies_in(source, order):
            return NotImplemented
        device = staging.driver.current_device()
        stream = staging.driver.current_stream(device)
        allocator = self._cupy.cuda.get_allocator()
        owner = getattr(allocator, "__self__", allocator)
        if id(owner) == self._managed_allocator or not staging.accepts(source, stream, device):
            return NotImplemented
        target = self._cupy.ndarray(source.shape, np.asarray(source, dtype).dtype, order=order)
        if not staging.is_on_device(target):
            # A second allocation in each call is cheap only on our pool, which may overflow.
            if not isinstance(owner, MemoryPool):
                self._managed_allocator = id(owner)
            return NotImplemented
        if not staging.upload(source, target, stream, waits=bool(wait)):
            return NotImplemented
        return target

    def set(self, target: Any, source: Any, stream: Any) -> Any:
        if (staging := self._staging) is None or staging.threads.is_alone():
            return NotImplemented
        if not (type(target) is self._cupy.ndarray and _matches(source, target)):
            return NotImplemented
        order = "C" if target.flags.c_contiguous else "F"
        if not (_lies_in(target, order) and _lies_in(source, order)):
            return NotImplemented
        device, stream = target.data.device_id, staging.chosen_or_current(stream)
        with on_device(staging.driver, device):
            if not (staging.accepts(source, stream, device) and staging.is_on_device(target)):
                return NotImplemented
            # CuPy hands the driver pageable memory here, and so waits for the stream too.
            return (
                None if staging.upload(source, target, stream, waits=True) else NotImplemented
            )

    def get(self, source: Any, stream: Any, order: Any, out: Any, blocking: Any) -> Any:
        if (staging := self._staging) is None:
            return NotImplemented
        is_alone = staging.threads.is_alone()
        if is_alone and (out is not None or source.nbytes < ALWAYS_NEW_PAGES):
            return NotImplemented
        if not (type(source) is self._cupy.ndarray and blocking is True):
            return NotImplemented
        if out is None and _is_plain_dtype(source.dtype):
            order = _upper(order)
            if order == "A":
                order = "F" if source.flags.f_contiguous else "C"
        elif _matches(out, source) and out.flags.writeable and out.flags.forc:
            order = "C" if out.flags.c_contiguous else "F"
        else:
            return NotImplemented
        if order not in ("C", "F"):
            return NotImplemented
        device, stream = source.data.device_id, staging.chosen_or_current(stream)
        with on_device(staging.driver, device):
            if not (staging.accepts(out, stream, device) and staging.is_on_device(source)):
                return NotImplemented
            if not _lies_in(source, order):
                if stream is not staging.driver.current_stream(device):
                    return NotImplemented  # CuPy's versions differ in how they switch
                cupy = self._cupy
                source = (cupy.ascontiguousarray if order == "C" else cupy.asfortranarray)(
                    source
                )
            if out is None:
                out = self._results.empty(source.shape, source.dtype, order)
            self._cupy._core.syncdetect._declare_synchronize()
            if not is_alone and staging.download(source, out, stream):
                return out
        return self._cupys_get(source, stream, order, out, True)


def _is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    has_extras = dtype.metadata is not None or dtype.names is not None
    return dtype.char in _PLAIN_DTYPES and dtype.isnative and not has_extras


def _is_plain(host: Any) -> bool:
    return type(host) in _PLAIN_TYPES and _is_plain_dtype(host.dtype)


def _matches(host: Any, device: Any) -> bool:
    return _is_plain(host) and (host.shape, host.dtype) == (device.shape, device.dtype)


def _names(wanted: Any, dtype: np.dtype[Any]) -> bool:
    try:
        return wanted is None or (
            np.dtype(wanted) == dtype and _is_plain_dtype(np.dtype(wanted))
        )
    except (TypeError, ValueError):
        return False


def _are_switches(*values: object) -> bool:
    return all(value is None or type(value) is bool for value in values)


def _upper(order: object) -> str:
    return order.upper() if type(order) is str else ""


def _lies_in(array: NDArray[Any], order: str) -> bool:
    flags = array.flags
    return flags.c_contiguous if order == "C" else order == "F" and flags.f_contiguous
