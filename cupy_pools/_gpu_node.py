"""The NUMA node of the GPU that this thread uses, for code that may have no GPU at all."""

from cupy_pools._native import libcuda
from cupy_pools._topology import gpu_node


def current_gpu_node() -> int | None:
    """Return None if the node is unknown or the thread has no context. Never starts CUDA."""
    device = libcuda.context_device()
    return None if device < 0 else gpu_node(libcuda.pci_bus_id(device))
