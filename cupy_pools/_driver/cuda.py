"""The driver for NVIDIA's GPUs. Importing this imports CuPy, but makes no CUDA call."""

from cupy.cuda import runtime

from cupy_pools._driver.interface import Captures, Ipc, VirtualMemory
from cupy_pools._driver.runtime import RuntimeDriver, RuntimeIpc, c_functions
from cupy_pools._native.driver import libcuda, libcuda_copies, libcuda_vmm


class _Captures:
    capture_id = staticmethod(libcuda.capture_id)
    graph_lifetime = staticmethod(libcuda.GraphLifetime)
    swap_capture_mode = staticmethod(libcuda.swap_capture_mode)


class _Ipc(RuntimeIpc):
    allocation_base = staticmethod(libcuda.allocation_base)


class CudaDriver(RuntimeDriver):
    """Adds `libcuda`. What frees call is compiled code, with no Python in between."""

    captures: Captures | None = _Captures()
    ipc: Ipc | None = _Ipc()
    push_device = staticmethod(libcuda.push_device)
    pop_device = staticmethod(libcuda.pop_device)
    is_capturing = staticmethod(libcuda.is_capturing)
    stream_id = staticmethod(libcuda.stream_id)

    def __init__(self) -> None:
        super().__init__()
        libcuda.load()
        self.copies = libcuda_copies.CudaCopies()

    def _find_entry_points(self) -> dict[str, object]:
        is_capturing = c_functions(libcuda).get("stream_is_capturing")
        return {**super()._find_entry_points(), "is_capturing": is_capturing}

    def ensure_context(self) -> None:
        if not libcuda.has_context():
            runtime.memGetInfo()

    def virtual_memory(self, device: int) -> VirtualMemory | None:
        if not libcuda_vmm.is_supported(device):
            return None
        return libcuda_vmm.CudaVirtualMemory(device, self.device_count())

    def active_devices(self) -> list[int]:
        current = [runtime.getDevice()] if libcuda.has_context() else []
        return sorted({*current, *filter(libcuda.is_active, range(self.device_count()))})
