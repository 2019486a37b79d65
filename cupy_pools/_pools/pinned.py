"""The pool for page-locked host memory."""

import functools
import operator
import os
import types
from collections.abc import Callable
from typing import Any, Literal

from cupy_pools._backings.allocator_source import PinnedAllocatorSource
from cupy_pools._backings.host import Host
from cupy_pools._backings.host_sources import HostSource, PinnedSource
from cupy_pools._backings.interface import Backing, Settings, source_of
from cupy_pools._base.launcher import IMPORTING_PID
from cupy_pools._base.optional_packages import import_cupy
from cupy_pools._base.output import warn
from cupy_pools._base.sizes import Size, SizeLike
from cupy_pools._driver.contexts import on_used_device
from cupy_pools._driver.pinning import MAPPED, PORTABLE
from cupy_pools._native.adaptors.cupy_pinned import PinnedAllocator
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.driver.errors import CUDA_NOT_INITIALIZED
from cupy_pools._native.driver.streams import Streams
from cupy_pools._pools.base import living_pools
from cupy_pools._pools.device import StandIn
from cupy_pools._pools.errors import out_of_pinned_memory
from cupy_pools._pools.host import HostPoolBase
from cupy_pools._pools.kept_options import keeps_options
from cupy_pools._pools.miss import PinnedMiss
from cupy_pools._pools.traffic import Traffic
from cupy_pools._portable.page_options import HugePages, NumaNode
from cupy_pools._system import register_at_fork
from cupy_pools._system.memory import Pages, topology

_FLAGS = {
    "cudaHostRegister": {"portable": 1, "mapped": 2, "read-only": 8},
    "cudaHostAlloc": {"portable": 1, "mapped": 2, "write-combined": 4},
}
# The options that say how memory is made, with their defaults.
_EXCLUDED_BY_ALLOCATOR = {
    "numa_node": "auto",
    "huge_pages": "auto",
    "strict": False,
    "pin_with": "cudaHostRegister",
    "flags": PORTABLE,
}
_UNSAFE_FORK = (
    "after this fork, copies between the GPU and pinned arrays can move stale data: Linux "
    "before 5.9, or 5.12 for reserved huge pages, gives the parent new pages when it writes. "
    "Use the 'spawn' start method, or pin_with='cudaHostAlloc'"
)


class PinnedMemoryPool(StandIn, HostPoolBase, PinnedAllocator):
    """A replacement for `cupy.cuda.PinnedMemoryPool`. Creating one makes no CUDA call.

    Args:
        allocator: A CuPy allocator of pinned memory to take segments from. It excludes the
            options from `numa_node` to `flags`.
        limit, reserve, growth, max_idle: As `MemoryPool`'s, for all GPUs together. A
            percentage is of the machine's memory.
        numa_node: "auto" for the current GPU's, a number, "interleave" or None.
        huge_pages: "auto" for transparent ones, "2MiB" or "1GiB" for reserved ones, or False.
        strict: Whether a placement that is refused raises, rather than falling back.
        pin_with: "cudaHostRegister", on pages that the pool maps, or "cudaHostAlloc".
        flags: The flags of that call. Default: portable.
        debug: Whether to find overruns, writes to dropped blocks and reads of new ones.
        sites: Whether reports and errors show which lines held the memory.
    """

    _kind = "pinned"
    _cupys_name = "PinnedMemoryPool"
    _protect_graphs = True
    _make_error = out_of_pinned_memory
    _miss = PinnedMiss

    @keeps_options
    def __init__(
        self,
        allocator: Callable[[int], Any] | None = None,
        *,
        limit: SizeLike | None = None,
        reserve: SizeLike = 0,
        growth: SizeLike | None = None,
        max_idle: SizeLike | None = "auto",
        numa_node: NumaNode = "auto",
        huge_pages: HugePages = "auto",
        strict: bool = False,
        pin_with: Literal["cudaHostRegister", "cudaHostAlloc"] = "cudaHostRegister",
        flags: int = PORTABLE,
        debug: bool = False,
        sites: bool = False,
    ) -> None:
        check_allocator(
            allocator,
            numa_node=numa_node,
            huge_pages=huge_pages,
            strict=strict,
            pin_with=pin_with,
            flags=flags,
        )
        self._allocator = allocator
        self._flags = parse_flags(pin_with, flags)
        self._registers = pin_with == "cudaHostRegister"
        cupy = import_cupy()
        from cupy_pools._pools.cupy_handles import pinned_layout_matches

        self._point_with(cupy.cuda.PinnedMemoryPointer, pinned_layout_matches())
        self._drop_finished_uploads = _dropper_of_finished_uploads(cupy)
        self._traffic = Traffic()
        pages = Pages(numa_node, huge_pages, strict)
        super().__init__(limit, reserve, growth, max_idle, sites, debug, pages)

    def _suits_staging(self) -> bool:
        """Other memory may be read-only or slow to read, and debug mode would fill it all."""
        return not (self._allocator or self._flags & ~(PORTABLE | MAPPED) or self._debug)

    def _connect(self) -> Streams:
        try:
            return super()._connect()
        except RuntimeError as error:
            # A parent that started CUDA without this package has left no other trace.
            is_child = os.getpid() != IMPORTING_PID
            if is_child and getattr(error, "status", None) == CUDA_NOT_INITIALIZED:
                return Streams(None)
            raise

    def _make_backing(self, streams: Streams, device: int, settings: Settings) -> Backing:
        if streams.driver is None:  # a forked child
            return Host(HostSource(Pages(numa_node=None)), settings)
        if self._allocator is not None:
            upstream = PinnedAllocatorSource(
                self._allocator,
                streams.driver,
                flushes=self._flushes,
                drop_finished_uploads=self._drop_finished_uploads,
            )
            return Host(upstream, settings)
        source = PinnedSource(
            self._pages,
            streams.driver,
            registers=self._registers,
            flags=self._flags,
            flushes=self._flushes,
            drop_finished_uploads=self._drop_finished_uploads,
        )
        return Host(source, settings)

    def _open(self, streams: Streams, device: int) -> DeviceCore:
        pool = super()._open(streams, device)
        source_of(pool).flush_other_caches()
        return pool

    # Any thread may ask for this pool's figures, or trim it. See Note [Stray contexts].

    def _in_use(self, *, poll: bool = True) -> DeviceCore | None:
        pool = super()._in_use(poll=False)
        if pool is not None and poll:
            asks_cuda = pool.parked.waiting_bytes > 0
            with on_used_device(pool.streams.driver if asks_cuda else None):
                pool.poll()
        return pool

    def _release(self, keep: Size, stream: Any = None) -> int:
        if self._traffic.results is not None:
            self._traffic.results.release(keep.resolve(topology.total_memory))
        pool = self._in_use(poll=False)
        with on_used_device(None if pool is None else pool.streams.driver):
            return super()._release(keep, stream)

    def free_all_blocks(self, stream: Any = None) -> None:
        """Release the segments in which nothing lives. Host memory belongs to no stream."""
        super().free_all_blocks()
        if self._is_inherited() or (os.getpid() != IMPORTING_PID and not self._used_pools()):
            return
        # Arrays from before install() return to the old pool, which nobody else flushes.
        if (pool := self._in_use(poll=False)) is not None:
            source_of(pool).flush_other_caches()
        else:
            for flush in list(self._flushes):
                flush()


def _dropper_of_finished_uploads(cupy: Any) -> Callable[[], object]:
    """Return what makes CuPy drop the buffers that it keeps for uploads which are over."""
    if cupy.__version__.startswith(("13.0.", "13.1.", "13.2.", "13.3.")):
        # These do so when they hear of another upload, and do not keep one that is over.
        finished = types.SimpleNamespace(done=True)
        return functools.partial(cupy.cuda.pinned_memory._add_to_watch_list, finished, None)
    flush_any_pool: Callable[[], object] = cupy.cuda.PinnedMemoryPool().free_all_blocks
    return flush_any_pool


def _prepare_for_fork() -> None:
    for allocator in living_pools():
        if isinstance(allocator, PinnedMemoryPool):
            for pool in allocator._used_pools().values():
                source = source_of(pool)
                # CuPy asks about these before each pinned allocation, and a child cannot.
                source.return_finished_blocks()
                is_unsafe = isinstance(source, PinnedSource) and source.is_unsafe_to_fork
                if is_unsafe and pool.heap.reserved_bytes:
                    warn(_UNSAFE_FORK)


register_at_fork(before=_prepare_for_fork)


def check_allocator(allocator: object, **options: object) -> None:
    """Check it against all the other options, without CuPy."""
    if allocator is None:
        return
    if not callable(allocator):
        raise TypeError(
            f"allocator={allocator!r} is not callable: expected None or a CuPy allocator of "
            "pinned memory, such as cupy.cuda.PinnedMemoryPool().malloc"
        )
    for name, default in _EXCLUDED_BY_ALLOCATOR.items():
        if options[name] != default:
            raise ValueError(
                f"{name}={options[name]!r} cannot apply to memory that allocator= places and "
                "pins: leave out one of the two"
            )


def parse_flags(pin_with: object, flags: Any) -> int:
    if not isinstance(pin_with, str) or pin_with not in _FLAGS:
        raise ValueError(f"pin_with={pin_with!r} is not {' or '.join(map(repr, _FLAGS))}")
    known = _FLAGS[pin_with]
    expected = ", ".join(f"{bit} ({name})" for name, bit in known.items())
    refusal = f"flags={flags!r} is not a sum of {pin_with}'s flags: {expected}"
    try:
        bits = operator.index(flags)
    except TypeError:
        raise TypeError(refusal) from None
    if bits & ~sum(known.values()):
        raise ValueError(refusal)
    return bits
