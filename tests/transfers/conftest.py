"""CuPy's arrays on host memory, behind the simulated link, with a smaller ring."""

import ctypes
import types

import numpy as np
import pytest

import cupy_pools
from cupy_pools._native.transfers import entry_points
from cupy_pools._system.processors import processors
from cupy_pools._transfers import hooks, staging, threads

MIB = 1 << 20


class Machine:
    """A program's view of the simulated GPU.

    Attributes:
        left_to_cupy: The name of each function of CuPy's own that has been called.
    """

    def __init__(self, gpu, cupy):
        self.gpu, self.cupy, self.left_to_cupy = gpu, cupy, []
        self.device = 0  # of new arrays
        self._memory = []

    def install(self, **options):
        self.pinned = self.gpu.pinned_pool(**options)
        return cupy_pools.install(False, self.pinned, report=False)

    def allocate(self, nbytes):
        cuda, memory = self.cupy.cuda, np.full(nbytes + 1, 0xEE, np.uint8)
        self._memory.append(memory)  # a copy may be queued for an array that is gone
        owner = cuda.UnownedMemory(memory.ctypes.data, nbytes, memory, self.device)
        return cuda.MemoryPointer(owner, 0)

    def view(self, array):
        """The device's bytes as they are now."""
        memory = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
        return np.ndarray(array.shape, array.dtype, memory, strides=array.strides)

    def holding(self, values):
        order = "F" if values.flags.fnc else "C"
        array = self.cupy.ndarray(values.shape, values.dtype, order=order)
        self.view(array)[...] = values
        return array

    def finish(self):
        for device in range(self.gpu.device_count()):
            self.gpu.finish_device(device)

    def stand_in(self, name):
        return lambda *arguments: self.left_to_cupy.append(name) or arguments


@pytest.fixture
def machine(gpu, monkeypatch):
    cupy = pytest.importorskip("cupy")
    machine = Machine(gpu, cupy)
    originals = hooks._find_originals()
    stand_ins = {name: machine.stand_in(name) for name in originals}
    entry_points.connect(**stand_ins, least=MIB)
    monkeypatch.setattr(staging, "RING_BYTES", MIB)
    monkeypatch.setattr(threads, "BYTES_A_HELPER", MIB // 16)
    four = types.SimpleNamespace(**vars(processors))
    four.allowed, four.granted = lambda: frozenset(range(4)), lambda: 4
    monkeypatch.setattr(threads, "processors", four)
    machine.processors = four
    make = hooks.Transfers
    monkeypatch.setattr(hooks, "Transfers", lambda pool, get: make(pool, stand_ins["get"]))
    previous = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(machine.allocate)
    machine.install()
    yield machine
    gpu.on_call = lambda name: None
    machine.finish()
    machine.pinned._drop_finished_uploads()
    cupy_pools.uninstall()
    cupy.cuda.set_allocator(previous)
    entry_points.connect(**originals, least=hooks.LEAST_BYTES)
    assert gpu.copies.events == {}
    assert machine.pinned.used_bytes() == 0
