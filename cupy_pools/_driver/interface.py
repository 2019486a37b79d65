"""All that a pool asks of a GPU. `runtime`, `cuda`, `hip` and `_simulator` answer.

Streams are passed as handles. The methods marked "in frees" must neither wait nor run
Python code on a real GPU: a free can happen in any finalizer or host callback.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cupy_pools._native.driver.streams import Streams


class Memory(Protocol):
    """A segment, which goes back to where it came from when this object dies."""

    @property
    def ptr(self) -> int: ...


class MemoryLocation(NamedTuple):
    """Where Linux manages a GPU's memory, if it does. By default it does not."""

    is_integrated: bool = False  # it is the host's, as on Jetson and DGX Spark
    node: int | None = None  # it is this NUMA node, as on Grace Hopper


class Event(Protocol):
    @property
    def done(self) -> bool: ...


class Lifetime(Protocol):
    @property
    def ended(self) -> bool:
        """Whether the graph is destroyed and its launches have finished."""


class VirtualMemory(Protocol):
    """One device's pages and addresses. Nothing here waits for a kernel."""

    @property
    def granularity(self) -> int: ...
    @property
    def peers(self) -> tuple[int, ...]:
        """The other devices to which `grant_access` opens the memory."""

    @property
    def has_descriptors(self) -> bool:
        """Whether pages can pass between processes as file descriptors."""

    @property
    def has_host_pages(self) -> bool:
        """Whether `create_on_host` works."""

    def reserve_addresses(self, nbytes: int) -> int: ...
    def free_addresses(self, address: int, nbytes: int) -> None: ...
    def create(self, nbytes: int, is_exportable: bool) -> int:
        """Return the handle of a new page."""

    def create_on_host(self, nbytes: int, node: int) -> int:
        """Likewise, in pinned memory on a NUMA node. Such a page is not for export."""

    def release(self, handle: int) -> None:
        """The page goes once its last mapping has gone too."""

    def map(self, address: int, nbytes: int, handle: int) -> None: ...
    def unmap(self, address: int, nbytes: int) -> None: ...
    def grant_access(self, address: int, nbytes: int) -> None: ...
    def export_descriptor(self, handle: int) -> int:
        """Return a new file descriptor, which keeps the page allocated until it is closed."""

    def import_descriptor(self, descriptor: int) -> int:
        """Return a handle to release. The caller still has to close the descriptor."""


class Captures(Protocol):
    """Without this part of a driver, what a capture touches is held for good."""

    def capture_id(self, stream: int) -> int | None:
        """Return None if the capture has been invalidated. In frees."""

    def graph_lifetime(self, stream: int) -> Lifetime:
        """In frees."""

    def swap_capture_mode(self, mode: int) -> int: ...


class Ipc(Protocol):
    """Names allocations from `malloc` to other processes."""

    def allocation_base(self, address: int) -> int: ...
    def ipc_handle(self, base: int) -> bytes: ...
    def ipc_open(self, handle: bytes) -> int:
        """Map another process's allocation on the current device, and return its base."""

    def ipc_close(self, base: int) -> None:
        """Does not wait for the work that uses the mapping."""


class Copies(Protocol):
    """Without this part of a driver, transfers are left to CuPy."""

    @property
    def functions(self) -> Sequence[int]:
        """The addresses of C functions like CUDA's. They copy to the device and to the host,
        and create, record, query, wait for and destroy an event."""

    def is_pageable(self, address: int) -> bool: ...
    def is_on_device(self, address: int) -> bool:
        """Managed memory is neither."""

    def may_copy(self, stream: int) -> bool:
        """Whether a copy on this stream would stay out of every capture."""


class Reporter(Protocol):
    def report(self, address: int, /) -> None: ...


Range = tuple[int, int, int, Reporter | None]
"""A start, a length and a byte. With a reporter the range is checked, and otherwise filled."""


class Scanner(Protocol):
    """Fills and checks one device's memory, for debug mode."""

    def may_launch(self, stream: int) -> bool:
        """Whether work on this living stream would stay out of every capture."""

    def run(self, ranges: Sequence[Range], is_on_stream: bool) -> None:
        """Queue them, in no order, on the current stream. Or run them beside it, and wait.

        The caller has relaxed the capture mode.
        """

    def wait_briefly(self, stream: int) -> None:
        """Wait for `run` on a stream that was idle, unless another's work holds it up."""

    def poll(self) -> None:
        """Report the first changed byte of each check that has failed by now. Never waits."""


class Driver(Protocol):
    """CuPy's runtime module has all that is required. The optional parts may be None."""

    streams: Streams
    captures: Captures | None
    ipc: Ipc | None
    copies: Copies | None
    stream_type: type
    """Objects of this type own their stream, unless they wrap a foreign one."""
    null: Any
    ptds: Any
    """The objects for handle 0 and for the per-thread default stream."""
    null_is_per_thread: bool
    """Whether work goes to the thread's own stream while handle 0 is current."""
    granularity: int
    """What `malloc` really takes for a request above half of this is a multiple of it."""
    entry_points: dict[str, object]
    """Optional capsules of C functions for the methods that every allocation calls."""

    def clock(self) -> float:
        """Return seconds, by which to time the other calls. Runs no Python code."""

    def device_count(self) -> int: ...
    def current_device(self) -> int: ...
    def push_device(self, device: int) -> None:
        """Make a device current until `pop_device`. In frees."""

    def pop_device(self) -> None:
        """Go back, and make no context where the thread had none. In frees."""

    def ensure_context(self) -> None: ...
    def total_memory(self) -> int: ...
    def free_memory(self) -> int:
        """Where Linux manages the memory, this takes its page cache for used."""

    def memory_location(self, device: int) -> MemoryLocation:
        """Makes no context."""

    def malloc(self, nbytes: int) -> Memory:
        """Allocate on the current device. Releasing the result waits for the device."""

    def virtual_memory(self, device: int) -> VirtualMemory | None:
        """Return None if the device has none."""

    def scanner(self, device: int) -> Scanner:
        """Makes no driver call."""

    def barrier(self, device: int) -> None:
        """Wait for all work on a device, without disturbing any capture."""

    def active_devices(self) -> list[int]:
        """Return the devices on which this process has a context."""

    def pci_bus_id(self, device: int) -> str: ...
    def host_register(self, address: int, nbytes: int, flags: int) -> None: ...
    def host_unregister(self, address: int) -> None: ...
    def host_alloc(self, nbytes: int, flags: int) -> int: ...
    def free_host(self, address: int) -> None: ...
    def memory_hooks(self) -> dict[str, Any]:
        """Return this thread's live dict of hooks. In frees."""

    def current_stream(self, device: int) -> Any:
        """Return an object with `ptr` and `device_id`. In frees."""

    def wrap_stream(self, handle: int) -> Any:
        """Return a new object for a stream that someone else owns. In frees."""

    def stream_table(self, device: int, count: int) -> list[Any] | None:
        """Return a list that always holds this thread's current streams, if there is one."""

    def is_capturing(self, stream: int) -> bool:
        """Never fails. In frees."""

    def stream_id(self, stream: int) -> int:
        """Return a number that is never reused, or 0 if streams have none."""

    def stream_is_idle(self, stream: int) -> bool: ...
    def record_event(self, device: int, stream: int) -> Event: ...
    def record_legacy_event(self, device: int) -> Event: ...
    def wait_event(self, stream: int, event: Any) -> None: ...
