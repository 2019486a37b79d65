"""The driver for AMD's GPUs, on a mock of HIP's library and a stand-in for CuPy's runtime."""

import ctypes
import gc
import inspect
import os
import shutil
import sys
import threading
from types import SimpleNamespace

import cupy
import pytest
from cupy.cuda import runtime
from mock_hip import GLOBAL_MODE, INVALID_VALUE, OUT_OF_MEMORY, MockHip, build_mock
from polling import comes_true

import cupy_pools
from cupy_pools._backings.interface import backing_of
from cupy_pools._base.variables import RUNTIME_ONLY_VARIABLE
from cupy_pools._driver import discovery
from cupy_pools._driver import hip as hip_module
from cupy_pools._driver import runtime as runtime_module
from cupy_pools._driver.interface import MemoryLocation
from cupy_pools._native.driver import libhip
from cupy_pools._native.driver.errors import is_out_of_memory
from cupy_pools._native.driver.runtime_calls import RuntimeCalls
from cupy_pools._pools.base import living_pools
from cupy_pools._system.memory import topology

MIB = 1 << 20
pytestmark = [
    pytest.mark.skipif(runtime.is_hip, reason="the mock would displace the real HIP"),
    pytest.mark.filterwarnings("ignore:ExternalStream is deprecated"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_mock(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def hip(built, tmp_path):
    """A copy, so that each test has a HIP of its own."""
    hip = MockHip(str(shutil.copy(built, tmp_path)))
    libhip.load(hip.path)
    return hip


@pytest.fixture
def cupys_runtime(hip, monkeypatch):
    class Memory:
        def __init__(self, size):
            self.ptr = hip.result("hipMalloc", size)

        def __del__(self):
            hip.call("hipFree", self.ptr)

    class Event:
        def __init__(self, disable_timing):
            self.ptr = hip.result("hipEventCreateWithFlags", 0)

        @property
        def done(self):
            hip.call("hipEventQuery", self.ptr)
            return True

    stand_in = SimpleNamespace(
        CUDARuntimeError=runtime.CUDARuntimeError,
        streamPerThread=runtime.streamPerThread,
        runtimeGetVersion=lambda: 70051831,
        getDevice=lambda: hip.result("hipGetDevice"),
        setDevice=lambda device: hip.call("hipSetDevice", device),
        getDeviceProperties=lambda device: {"integrated": device},
        memGetInfo=lambda: (1 << 30, 1 << 30),
        malloc=lambda size: hip.result("hipMalloc", size),
        free=lambda address: hip.call("hipFree", address),
        eventRecord=lambda event, stream: hip.call("hipEventRecord", event, stream),
    )
    classes = SimpleNamespace(Memory=Memory, Event=Event, device=None)
    monkeypatch.setattr(runtime_module, "cupy", SimpleNamespace(cuda=classes))
    monkeypatch.setattr(runtime_module, "runtime", stand_in)
    monkeypatch.setattr(hip_module, "runtime", stand_in)
    monkeypatch.setattr(sys.modules["cupy_backends.cuda.api.runtime"], "__file__", hip.path)
    return stand_in


@pytest.fixture
def driver(hip, cupys_runtime, monkeypatch):
    """Its aliases of CuPy's calls are replaced. `current` holds the current stream."""
    monkeypatch.setattr(topology, "kernel_version", lambda: (6, 1))
    calls = RuntimeCalls(cupys_runtime)

    class Driver(hip_module.HipDriver):
        current = cupy.cuda.Stream.null
        device_count = staticmethod(lambda: 2)
        current_device = staticmethod(cupys_runtime.getDevice)
        push_device, pop_device = calls.push_device, calls.pop_device
        pci_bus_id = staticmethod(libhip.pci_bus_id)
        stream_table = staticmethod(lambda device, count: None)
        host_alloc = staticmethod(lambda size, flags: hip.result("hipHostMalloc", size, flags))
        free_host = staticmethod(lambda address: hip.call("hipHostFree", address))

        def current_stream(self, device):
            return self.current

    yield Driver()
    gc.collect()
    # One that died later would call the real runtime.
    assert [pool for pool in living_pools() if isinstance(pool._driver, Driver)] == []


def on(driver, pool):
    pool._driver = driver
    return pool


def enter_new_stream(driver, hip):
    driver.current = cupy.cuda.ExternalStream(hip.new_stream(), 0)
    return driver.current.ptr


def test_auto_stays_on_segments_and_gives_them_back(driver):
    pool = on(driver, cupy_pools.MemoryPool(backing="auto"))
    address = pool.malloc(4 * MIB).ptr
    assert pool.malloc(4 * MIB).ptr == address == driver.ipc.allocation_base(address + 9)
    assert "no virtual memory" in backing_of(pool._current()).status().barred_because
    pool.free_all_blocks()
    with pytest.raises(libhip.HipError, match="hipMemGetAddressRange failed"):
        driver.ipc.allocation_base(address)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"backing": "vmm"}, "use the default"), ({"overflow": "1GiB"}, "leave the option out")],
)
def test_what_needs_virtual_memory_is_refused(driver, options, remedy):
    pool = on(driver, cupy_pools.MemoryPool(**{"backing": "auto", **options}))
    with pytest.raises(RuntimeError, match=f"NVIDIA's.*{remedy}"):
        pool.malloc(1)


def test_pinning_goes_to_hip_and_not_to_cupys_stub(driver, hip):
    pool = on(driver, cupy_pools.PinnedMemoryPool())
    pool.malloc(MIB)
    assert hip.count("registered") == 1
    pool.trim()
    assert hip.count("registered") == 0


def test_a_refused_registration_falls_back_and_leaves_no_error_behind(driver, hip):
    pool = on(driver, cupy_pools.PinnedMemoryPool())
    hip.fail("hipHostRegister")
    assert libhip.allocation_base(pool.malloc(MIB).ptr)
    assert (hip.count("registered"), hip.library.hipGetLastError()) == (0, 0)


def test_running_out_is_told_from_other_errors(hip):
    for status in (INVALID_VALUE, OUT_OF_MEMORY):
        hip.fail("hipHostRegister", status)
        with pytest.raises(RuntimeError, match="hipHostRegister failed: hipError") as caught:
            libhip.host_register(4096, 4096, 1)
        assert is_out_of_memory(caught.value) == (status == OUT_OF_MEMORY)


def test_a_graph_holds_its_memory_until_its_last_launch_is_over(driver, hip):
    pool = on(driver, cupy_pools.MemoryPool(backing="malloc"))
    stream = enter_new_stream(driver, hip)
    hip.begin_capture(stream)
    captured = pool.malloc(4 * MIB).ptr  # which would destroy the capture, unless relaxed
    graph = hip.end_capture(stream)
    assert pool.malloc(4 * MIB).ptr != captured
    hip.call("hipGraphLaunch", graph, stream)
    hip.call("hipGraphDestroy", graph)
    assert pool.stats().graph_bytes == 4 * MIB
    hip.call("hipStreamSynchronize", stream)
    assert pool.stats().graph_bytes == 0


@pytest.mark.parametrize("end", ["hipStreamSynchronize", "hipStreamDestroy"])
def test_a_block_waits_for_a_stream_and_no_event_is_queried(driver, hip, end):
    pool = on(driver, cupy_pools.MemoryPool(backing="malloc"))
    block, reader = pool.malloc(4 * MIB), cupy.cuda.ExternalStream(hip.new_stream(), 0)
    block.mem._record_stream(reader)
    del block
    driver.current = reader
    pool.malloc(1)  # vouches for the stream
    assert pool.stats().waiting_bytes == 4 * MIB
    hip.call(end, reader.ptr)
    assert (pool.stats().waiting_bytes, hip.count("event_queries")) == (0, 0)


def test_a_dying_stream_is_waited_for_without_harm_to_a_capture(hip):
    class Stream:
        def __init__(self, ptr, _foreign_stream_ref=None):
            self.ptr, self._foreign_stream_ref = ptr, _foreign_stream_ref

        def __del__(self):
            seen.append(marker.done)

    libhip.wait_before_destruction(Stream)
    busy, capturing, seen = hip.new_stream(), hip.new_stream(), []
    marker = libhip.Marker(busy, None)
    hip.begin_capture(capturing)
    Stream(capturing)
    Stream(busy, "its owner")
    Stream(busy)
    assert seen == [False, False, True]
    assert libhip.capture_id(capturing) is not None
    assert libhip.swap_capture_mode(GLOBAL_MODE) == GLOBAL_MODE


def test_a_thread_waits_for_its_own_stream_as_it_ends(hip):
    def work():
        markers.append(libhip.Marker(runtime.streamPerThread, None))
        markers.append(markers[0].done)

    markers = []
    (thread := threading.Thread(target=work)).start()
    thread.join()  # which returns before the C library is done with the thread
    assert comes_true(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"), 60)
    assert (markers[1], markers[0].done) == (False, True)


def test_a_marker_that_a_capture_has_caught_survives_many_launches(hip):
    stream = hip.new_stream()
    hip.begin_capture(stream)
    marker = libhip.Marker(stream, None)
    graph = hip.end_capture(stream)
    for _ in range(3):
        hip.call("hipGraphLaunch", graph, stream)
        hip.call("hipStreamSynchronize", stream)
        assert not marker.done


def test_a_callback_may_outlive_its_marker(hip):
    stream = hip.new_stream()
    libhip.Marker(stream, None)  # a fault here shows under the sanitizers
    later = libhip.Marker(stream, SimpleNamespace(ptr=5))
    assert (later.done, later.ptr) == (False, 5)
    hip.call("hipStreamSynchronize", stream)
    assert later.done


@pytest.mark.parametrize(
    "call", ["hipStreamGetCaptureInfo_v2", "hipUserObjectCreate", "hipGraphRetainUserObject"]
)
def test_a_lifetime_that_cannot_be_watched_raises(hip, call):
    stream = hip.new_stream()
    hip.begin_capture(stream)
    hip.fail(call)
    with pytest.raises(libhip.HipError, match=call.removesuffix("_v2")):
        libhip.GraphLifetime(stream)


def test_the_states_of_a_capture(hip):
    def state():
        return libhip.is_capturing(stream), libhip.capture_id(stream) is not None

    stream = hip.new_stream()
    assert state() == (False, False)
    hip.begin_capture(stream)
    assert state() == (True, True)
    hip.library.mock_invalidate(ctypes.c_void_p(stream))
    assert state() == (True, False)
    hip.call("hipStreamDestroy", stream)
    assert (libhip.is_capturing(stream), hip.library.hipGetLastError()) == (False, 0)


def test_stream_ids_tell_a_recycled_handle_where_hip_has_them(hip, tmp_path_factory):
    stream = hip.new_stream()
    first = libhip.stream_id(stream)
    hip.call("hipStreamDestroy", stream)
    assert hip.new_stream() == stream
    assert libhip.stream_id(stream) not in (0, first)
    older = MockHip(build_mock(tmp_path_factory.mktemp("hip"), "-DWITHOUT_STREAM_IDS"))
    libhip.load(older.path)
    assert libhip.stream_id(older.new_stream()) == 0


def test_a_library_that_will_not_do_is_named_and_changes_nothing(hip):
    with pytest.raises(RuntimeError, match=r"libmissing\.so is not loaded"):
        libhip.load("libmissing.so")
    with pytest.raises(RuntimeError, match=r"no hipGetDevice: .* needs ROCm 7\.0"):
        libhip.load("libc.so.6")
    assert libhip.pci_bus_id(1) == "0000:c1:00.0"


def test_an_older_rocm_is_refused(driver, cupys_runtime):
    cupys_runtime.runtimeGetVersion = lambda: 60443482
    with pytest.raises(RuntimeError, match=r"runs on ROCm 6\.4: cupy_pools needs ROCm 7\.0"):
        type(driver)()


def test_only_devices_in_use_are_active_and_a_barrier_returns_to_the_current(driver):
    assert driver.active_devices() == []
    driver.barrier(1)
    assert (driver.active_devices(), driver.current_device()) == ([1], 0)
    assert [driver.memory_location(device) for device in (0, 1)] == [
        MemoryLocation(),
        MemoryLocation(is_integrated=True),
    ]


def test_each_thread_returns_through_its_own_devices(cupys_runtime):
    calls, seen = RuntimeCalls(cupys_runtime), []

    def visit():
        calls.push_device(1)
        calls.push_device(0)
        for _ in range(2):
            calls.pop_device()
            seen.append(cupys_runtime.getDevice())

    cupys_runtime.setDevice(1)
    calls.push_device(0)
    (thread := threading.Thread(target=visit)).start()
    thread.join()
    calls.pop_device()
    assert (seen, cupys_runtime.getDevice()) == ([1, 0], 1)


@pytest.mark.parametrize(
    ("error", "is_capturing"), [(RuntimeError(), True), (runtime.CUDARuntimeError(1), False)]
)
def test_the_runtimes_test_for_a_capture_never_fails(cupys_runtime, error, is_capturing):
    def fail(stream):
        raise error

    cupys_runtime.streamIsCapturing = fail
    assert RuntimeCalls(cupys_runtime).is_capturing(9) is is_capturing


@pytest.mark.parametrize(
    ("is_hip", "variable", "name"),
    [(False, "", "CudaDriver"), (True, "", "HipDriver"), (False, "1", "RuntimeDriver")],
)
def test_cupys_build_decides_and_frees_run_no_python(monkeypatch, is_hip, variable, name):
    monkeypatch.setattr(runtime, "is_hip", is_hip)
    monkeypatch.setenv(RUNTIME_ONLY_VARIABLE, variable)
    monkeypatch.setattr(runtime_module, "only_driver", lambda kind: kind)
    kind = discovery.start_cuda()
    assert kind.__name__ == name
    in_frees = [kind.push_device, kind.pop_device, kind.is_capturing]
    if kind.captures is not None:
        in_frees += kind.captures.capture_id, kind.captures.graph_lifetime
    assert [call for call in in_frees if inspect.isfunction(call)] == []


FOLLOWS_THE_GPU = """
import ctypes, os, sys
from unittest import mock
import cupy_pools
with mock.patch("os.path.exists", "/dev/kfd".__eq__):
    from cupy_pools._driver import discovery
from cupy_pools._native.driver import libhip

discovery.topology.gpu_node = {"0000:c0:00.0": 3, "0000:c1:00.0": 5}.get
print("not loaded:", discovery.current_gpu_node())
libhip.HIP_LIBRARY = libhip.HSA_LIBRARY = sys.argv[1]
hip = ctypes.CDLL(sys.argv[1])
print("loaded:", discovery.current_gpu_node(), ctypes.c_int.in_dll(hip, "mock_started").value)
hip.hipSetDevice(1)
print("started:", discovery.current_gpu_node())
hip.hipMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1))
print("in use:", discovery.current_gpu_node(), flush=True)
if os.fork() == 0:
    print("forked:", discovery.current_gpu_node())
else:
    os.wait()
"""


def test_the_node_is_known_once_a_gpu_is_in_use_and_asking_starts_nothing(python, built):
    result = python(built, code=FOLLOWS_THE_GPU)
    assert result.stdout.splitlines() == [
        "not loaded: None",
        "loaded: None 0",
        "started: None",
        "in use: 5",
        "forked: None",
    ], result.stderr


@pytest.mark.parametrize("files", [[], ["/dev/kfd", "/proc/driver/nvidia"]])
def test_other_machines_ask_libcuda(monkeypatch, files):
    monkeypatch.setattr(
        discovery, "os", SimpleNamespace(path=SimpleNamespace(exists=files.count))
    )
    assert discovery._vendors_library() is discovery.libcuda
