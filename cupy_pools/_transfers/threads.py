"""How many threads copy, and on which processors."""

from cupy_pools._base.launcher import ranks_on_node
from cupy_pools._base.sizes import MIB
from cupy_pools._driver.interface import Driver
from cupy_pools._native.transfers.copy_threads import CopyThreads
from cupy_pools._system.memory import topology
from cupy_pools._system.processors import processors

MOST_THREADS = 12  # these fill a PCIe 5 link, or else the host's memory is the limit
BYTES_A_HELPER = 4 * MIB
_HELPERS_THAT_FILL_MEMORY = 7


class Threads:
    """Each GPU has helpers of its own, on its node. A count includes the caller."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._share = max(processors.granted() // ranks_on_node(), 1)
        self._cache_bytes = processors.shared_cache_bytes()
        self._near: dict[int, frozenset[int]] = {}
        self._running: dict[int, tuple[frozenset[int], CopyThreads]] = {}

    def _cpus(self, device: int) -> frozenset[int]:
        """Asked each time, since a program may bind itself at any point."""
        if device not in self._near:
            node = topology.gpu_node(self._driver.pci_bus_id(device))
            self._near[device] = frozenset() if node is None else processors.of_node(node)
        allowed = processors.allowed()
        near = allowed & self._near[device]
        return near if len(near) > 1 else allowed

    def is_alone(self) -> bool:
        """One thread is no faster than the driver."""
        return self._share == 1 or len(processors.allowed()) == 1

    def should_cache(self, helpers: int, ring_bytes: int) -> bool:
        """Whether to keep a reused ring in the cache, from which the link then reads.

        That spares the host's memory two passes of three, but slows each thread.
        """
        return helpers >= _HELPERS_THAT_FILL_MEMORY and 2 * ring_bytes <= self._cache_bytes

    def for_transfer(self, device: int, nbytes: int) -> tuple[CopyThreads, int]:
        """Return the threads, and how many of them should help."""
        cpus = self._cpus(device)
        helpers = min(min(len(cpus), self._share, MOST_THREADS) - 1, nbytes // BYTES_A_HELPER)
        their_cpus, threads = self._running.get(device, (None, None))
        if threads is None or their_cpus != cpus:
            threads = CopyThreads()
            self._running[device] = cpus, threads
        if threads.helpers < helpers:
            with processors.running_on(cpus):
                threads.start(helpers)
        return threads, helpers
