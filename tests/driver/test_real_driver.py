"""The real driver's own code, on a stand-in for CUDA that knows when contexts are made."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cupy
import pytest
from cupy.cuda import runtime

import cupy_pools
from cupy_pools._driver import cuda as cuda_module
from cupy_pools._driver import runtime as runtime_module
from cupy_pools._driver.interface import MemoryLocation
from cupy_pools._native.system.syscalls import Mapping
from cupy_pools._pools.base import living_pools
from cupy_pools._scopes import reachable_memory

MIB, GIB = 1 << 20, 1 << 30
OURS = 3
INVALID_VALUE = 1


class Cuda(threading.local):
    """Four GPUs. A call that needs a context makes one, on GPU 0 if the thread has none."""

    CUDARuntimeError = runtime.CUDARuntimeError
    streamPerThread = runtime.streamPerThread

    def __init__(self, contexts, log, attributes):
        self.contexts, self.log, self.attributes = contexts, log, attributes
        self.stack = []

    def call(self, name, result=None):
        self.setDevice(self.getDevice())
        self.log.append((name, self.getDevice()))
        return result

    def getDevice(self):
        return self.stack[-1] if self.stack else 0

    def setDevice(self, device):
        self.stack[-1:] = [device]
        self.contexts.add(device)

    def push_device(self, device):
        self.stack.append(device)
        self.contexts.add(device)

    def deviceGetAttribute(self, attribute, device):
        if attribute not in self.attributes:
            raise runtime.CUDARuntimeError(INVALID_VALUE)
        return self.attributes[attribute]

    def __getattr__(self, name):
        result = {"memGetInfo": (GIB, GIB)}.get(name, 0)
        return lambda *arguments: self.call(name, result)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda(set(), [], {18: 0})

    monkeypatch.setattr(cuda_module.libcuda_copies, "CudaCopies", lambda: None)

    class Resource:
        ptr = 1 << 40

        def __init__(self, *arguments, **options):
            cuda.call("create")

        @property
        def done(self):
            return cuda.call("query", True)

        def __del__(self):
            cuda.call("destroy")

    class Device:
        def __init__(self, device):
            self.id = device

        def __enter__(self):
            self.previous = cuda.getDevice()
            cuda.setDevice(self.id)

        def __exit__(self, *exception):
            cuda.setDevice(self.previous)

    classes = SimpleNamespace(Event=Resource, Stream=Resource, Memory=Resource, Device=Device)
    libcuda = SimpleNamespace(
        load=lambda: None,
        has_context=lambda: bool(cuda.stack),
        is_active=cuda.contexts.__contains__,
    )
    monkeypatch.setattr(runtime_module, "cupy", SimpleNamespace(cuda=classes))
    monkeypatch.setattr(runtime_module, "runtime", cuda)
    monkeypatch.setattr(cuda_module, "runtime", cuda)
    monkeypatch.setattr(cuda_module, "libcuda", libcuda)
    monkeypatch.setattr(cupy.cuda, "Device", Device)
    return cuda


@pytest.fixture
def driver(cuda):
    """This thread has chosen its GPU. The driver's aliases of CUDA's calls are replaced."""
    mappings = []

    class Driver(cuda_module.CudaDriver):
        captures = None
        current_device = staticmethod(cuda.getDevice)
        push_device = staticmethod(cuda.push_device)
        pop_device = staticmethod(lambda: cuda.stack.pop())
        host_register = staticmethod(cuda.hostRegister)
        host_unregister = staticmethod(cuda.hostUnregister)
        free_host = staticmethod(cuda.freeHost)
        device_count = staticmethod(lambda: 4)
        pci_bus_id = staticmethod(lambda device: "")
        current_stream = staticmethod(lambda device: cupy.cuda.Stream.null)
        stream_table = staticmethod(lambda device, count: None)
        is_capturing = staticmethod(lambda stream: False)
        virtual_memory = staticmethod(lambda device: None)
        _find_entry_points = staticmethod(dict)

        def host_alloc(self, nbytes, flags):
            mappings.append(Mapping(nbytes))
            return cuda.call("hostAlloc", mappings[-1].ptr)

    cuda.setDevice(OURS)
    yield Driver()
    # One that died later would call the real CUDA.
    assert [pool for pool in living_pools() if isinstance(pool._driver, Driver)] == []


@pytest.fixture
def in_background(cuda):
    """Run in a thread that has chosen no GPU, and return the calls that it made."""

    def run(function):
        def leave_no_context():
            function()
            assert (cuda.contexts, cuda.stack) == ({OURS}, [])

        cuda.log.clear()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(leave_no_context).result()
        assert {device for _, device in cuda.log} <= {OURS}
        return {name for name, _ in cuda.log}

    return run


def on(driver, pool):
    pool._driver = driver
    return pool


def test_a_barrier_and_events_are_on_their_own_device(driver, in_background):
    events = []
    assert in_background(lambda: driver.barrier(OURS)) == {"malloc", "free"}
    assert "eventRecord" in in_background(lambda: events.append(driver.record_event(OURS, 9)))
    assert "create" in in_background(lambda: events.append(driver.record_legacy_event(OURS)))


def test_a_thread_gets_its_own_device_back_after_a_failure(driver, cuda, monkeypatch):
    def fail(nbytes):
        raise runtime.CUDARuntimeError(INVALID_VALUE)

    monkeypatch.setattr(cuda, "malloc", fail)
    with pytest.raises(runtime.CUDARuntimeError):
        driver.barrier(1)
    assert cuda.stack == [OURS]


@pytest.mark.parametrize(
    ("pin_with", "unpin"),
    [("cudaHostRegister", "hostUnregister"), ("cudaHostAlloc", "freeHost")],
)
def test_unpinning_in_a_trim_or_a_finalizer(driver, in_background, pin_with, unpin):
    pool = on(driver, cupy_pools.PinnedMemoryPool(pin_with=pin_with))
    pool.malloc(MIB)
    assert unpin in in_background(pool.trim)
    outlives_its_pool = [pool.malloc(MIB)]
    del pool
    assert unpin in in_background(outlives_its_pool.clear)


@pytest.mark.parametrize("method", ["free_bytes", "trim", "free_all_blocks"])
def test_asking_about_a_pinned_block_that_waits(driver, in_background, method):
    pool = on(driver, cupy_pools.PinnedMemoryPool())
    cupy_pools.record_stream(pool.malloc(MIB), cupy.cuda.Stream.null)
    assert "query" in in_background(getattr(pool, method))


def test_a_device_pool_that_dies(driver, in_background):
    pools = [on(driver, cupy_pools.MemoryPool(backing="malloc"))]
    pools[0].malloc(4 * MIB)
    assert "destroy" in in_background(pools.clear)


def test_flushing_a_pool_whose_limit_is_a_share_of_the_card(driver, in_background):
    pool, flushes = on(driver, cupy_pools.MemoryPool(limit="90%", backing="malloc")), []
    pool._flushes.append(lambda: flushes.append("CuPy's pool"))
    assert (in_background(pool.free_all_blocks), flushes) == (set(), ["CuPy's pool"])


def test_a_leak_check_looks_at_each_devices_plans(driver, cuda, in_background, monkeypatch):
    import cupy.fft._cache

    pool = on(driver, cupy_pools.MemoryPool(backing="malloc"))
    pool.malloc(1)
    monkeypatch.setattr(cupy.fft._cache, "get_plan_cache", lambda: cuda.call("plans", []))
    assert in_background(lambda: reachable_memory.held_by_cupy(pool)) == {"plans"}


@pytest.mark.parametrize(
    ("attributes", "location"),
    [
        pytest.param({18: 0, 130: 0, 131: 0}, MemoryLocation(), id="discrete"),
        pytest.param({18: 0}, MemoryLocation(), id="discrete, old driver"),
        pytest.param({18: 1}, MemoryLocation(is_integrated=True), id="integrated, old driver"),
        pytest.param({18: 0, 130: 1, 131: 4}, MemoryLocation(node=4), id="a node"),
    ],
)
def test_where_the_memory_is_needs_no_context(driver, cuda, attributes, location):
    cuda.attributes.update(attributes)
    assert (driver.memory_location(1), cuda.contexts, cuda.log) == (location, {OURS}, [])
