"""The pinned pool under real copies, captures and forks."""

import itertools
import mmap

import cupy
import cupyx
import numpy as np
import pytest
from cupy.cuda import runtime
from cupy.cuda.pinned_memory import is_memory_pinned

import cupy_pools
from cupy_pools import PinnedMemoryPool, numpy_allocator, record_stream
from cupy_pools._system.memory import topology

MIB = 1 << 20
COUNT = MIB  # of int32
PINNERS = ["cudaHostRegister", "cudaHostAlloc"]


@pytest.fixture(autouse=True)
def quiet_device():
    yield
    cupy.cuda.Device().synchronize()


@pytest.fixture
def stall(slow_copy):
    """Keep the current stream busy for about 0.2 s."""
    scratch = cupy.empty(8, cupy.int32)
    return lambda: slow_copy(scratch, scratch)


def install(**options):
    return cupy_pools.install(False, PinnedMemoryPool(**options), report=False).pinned


def filled(pool, count, value):
    array = pool.empty(count, np.int32)
    array[:] = value
    return array


def assert_copies_both_ways(host):
    expected = np.arange(host.size, dtype=host.dtype)
    assert is_memory_pinned(host.ctypes.data)
    assert is_memory_pinned(host[-1:].ctypes.data)
    device = cupy.empty(host.shape, host.dtype)
    host[:] = expected
    device.set(host)
    assert np.array_equal(device.get(), expected)
    host[:] = 0
    device.get(out=host)
    assert np.array_equal(host, expected)


@pytest.mark.parametrize(
    ("pin_with", "flags"), [*itertools.product(PINNERS, (0, 1, 3)), ("cudaHostAlloc", 5)]
)
def test_copies_with_each_way_of_pinning(pin_with, flags):
    neighbour = cupy.cuda.PinnedMemory(100)  # the driver may put the next one right behind
    pool = install(pin_with=pin_with, flags=flags, strict=True)
    for count in (MIB // 4, 1, 1025, MIB // 4 + 3):
        host = cupyx.empty_pinned(count, np.int32)
        assert host.ctypes.data % (mmap.PAGESIZE if count > 1 else 512) == 0
        assert_copies_both_ways(host)
    address = host.ctypes.data
    del host, neighbour
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0
    assert not is_memory_pinned(address)


def test_copies_from_a_pool_on_cupys_pool():
    lower = cupy.cuda.PinnedMemoryPool()
    pool = install(allocator=lower.malloc)
    for count in (1, 1025, MIB + 3):
        assert_copies_both_ways(cupyx.empty_pinned(count, np.int32))
    assert pool.stats().reserved_bytes > 4 * MIB
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0
    assert lower.n_free_blocks() >= 2


def test_sizes_are_exact():
    pool = install()
    assert np.frombuffer(cupy.cuda.alloc_pinned_memory(8_000_000)).size == 1_000_000
    pool.free_all_blocks()
    host = cupyx.empty_pinned(129 * MIB, np.uint8)
    assert pool.stats().reserved_bytes == 129 * MIB
    assert pool.placement(host).untouched_bytes == 0
    assert is_memory_pinned(host[-1:].ctypes.data)


def test_max_idle_unpins_what_was_dropped():
    pool = install(max_idle=0)
    for size in (2, 4, 8, 16):
        cupyx.empty_pinned(size * MIB, np.uint8)
    assert pool.stats().reserved_bytes == 16 * MIB


def test_an_upload_over_the_limit_falls_back():
    pool, host = install(limit="1MiB"), np.arange(COUNT, dtype=np.int32)
    with pytest.warns(Warning, match="synchronous transfer"):
        device = cupy.asarray(host)
    assert np.array_equal(device.get(), host)
    assert pool.stats().peak_reserved_bytes == 0


def test_uploads_in_flight_do_not_exhaust_a_limit(stall, recwarn):
    pool = install(limit="6MiB")
    hosts = [np.full(COUNT + 100 * number, number, np.int32) for number in range(4)]
    stall()
    devices = [cupy.asarray(host) for host in hosts]
    assert all(map(np.array_equal, map(cupy.asnumpy, devices), hosts))
    assert not [warning for warning in recwarn if "synchronous" in str(warning.message)]
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0


def test_a_copy_never_spans_two_registrations():
    pool = install(growth="8MiB", limit="16MiB")
    halves = [pool.malloc(8 * MIB), pool.malloc(8 * MIB)]
    halves.clear()
    assert_copies_both_ways(pool.empty(3 * MIB, np.int32))


@pytest.mark.parametrize("way", ["default stream", "current stream", "stream argument"])
@pytest.mark.parametrize("limit", [None, 4 * COUNT])
def test_a_dropped_source_is_safe_from_another_class(stall, way, limit):
    pool = install(reserve=4 * COUNT, limit=limit)
    device, host = cupy.empty(COUNT, np.int32), filled(pool, COUNT, 1)
    stream = cupy.cuda.get_current_stream()
    if way != "default stream":
        stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stall()
        if way != "stream argument":
            device.set(host)
    if way == "stream argument":
        device.set(host, stream)
    del host
    filled(pool, COUNT // 4, 2)
    stream.synchronize()
    assert (device.get() == 1).all()


@pytest.mark.parametrize("recorded", [True, False])
def test_only_record_stream_protects_from_the_same_class(stall, recorded):
    pool = install(reserve=8 * COUNT)
    device, host = cupy.empty(COUNT, np.int32), filled(pool, COUNT, 1)
    address = host.ctypes.data
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stall()
        device.set(host)
    if recorded:
        record_stream(host[5:], stream)
    del host
    other = filled(pool, COUNT, 2)
    stream.synchronize()
    if recorded:
        assert (device.get() == 1).all()
    else:
        assert other.ctypes.data == address  # as on CuPy's pool
    assert pool.stats().waiting_bytes == 0


@pytest.mark.parametrize("pin_with", PINNERS)
def test_trim_waits_for_a_copy_in_flight(stall, pin_with):
    pool = install(pin_with=pin_with)
    device, host = cupy.empty(COUNT, np.int32), filled(pool, COUNT, 1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stall()
        device.set(host)
    del host
    assert pool.trim() == 4 * COUNT
    assert stream.done
    assert (device.get() == 1).all()


@pytest.mark.parametrize("own_stream", [False, True])
def test_cupys_own_temporaries_survive_under_numpy_allocator(stall, own_stream):
    pool = install(reserve="64MiB")
    hosts = [np.full(2 * COUNT, number, np.int32) for number in range(4)]
    devices = [cupy.empty(COUNT, np.int32) for _ in hosts]
    stream = cupy.cuda.get_current_stream()
    if own_stream:
        stream = cupy.cuda.Stream(non_blocking=True)
    with stream, numpy_allocator(pool):
        np.empty(1)
        stall()
        for device, host in zip(devices, hosts, strict=True):
            device.set(host[::2])
        np.full(COUNT, -1, np.int32)
    stream.synchronize()
    assert [np.unique(device.get()).tolist() for device in devices] == [[0], [1], [2], [3]]
    assert pool.stats().peak_reserved_bytes == 64 * MIB


def test_get_lands_in_pinned_memory():
    pool, expected = install(), np.arange(COUNT, dtype=np.int32)
    device = cupy.asarray(expected)
    with numpy_allocator(pool):
        for _ in range(20):
            host = device.get()
    assert is_memory_pinned(host.ctypes.data)
    assert host.flags.owndata
    assert np.array_equal(host, expected)
    assert pool.stats().peak_reserved_bytes <= 10 * host.nbytes


@pytest.mark.parametrize("pin_with", PINNERS)
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.needs("captures")
def test_a_cold_allocation_in_a_global_capture_is_kept_for_the_graph(pin_with, non_blocking):
    pool, device = install(pin_with=pin_with), cupy.empty(COUNT, np.int32)
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        try:
            host = filled(pool, COUNT, 1)
            # `set` refuses to be captured.
            runtime.memcpyAsync(
                device.data.ptr,
                host.ctypes.data,
                host.nbytes,
                runtime.memcpyHostToDevice,
                stream.ptr,
            )
            del host
        finally:
            graph = stream.end_capture()
        pool.trim()
        filled(pool, COUNT, 2)
        graph.launch(stream)
        stream.synchronize()
    assert (device.get() == 1).all()
    assert pool.stats().graph_bytes == 4 * COUNT


@pytest.mark.linux("forks")
def test_forks_before_and_after_the_first_use(python):
    result = python(
        "-Wignore",
        "-c",
        """
import os, sys, cupy, cupyx, numpy, cupy_pools

pool = cupy_pools.install().pinned
if os.fork() == 0:
    print("early child", pool.placement(cupyx.empty_pinned(10)).pinned, flush=True)
    os._exit(0)
os.wait()
host = cupyx.empty_pinned(1 << 20, "i4")
host[:] = 7
device = cupy.asarray(numpy.arange(1 << 20, dtype="i4"))  # stays on CuPy's watch list
cupy.cuda.Device().synchronize()
if os.fork() == 0:
    own = cupyx.zeros_pinned(10)
    print("late child", host.mean(), pool.placement(own).pinned, pool.used_bytes(), flush=True)
    del host
    pool.free_all_blocks()
    os._exit(0)
os.wait()
host[:] = 8
device.set(host)
print("parent", device.get().mean())
""",
    )
    expected = "early child True\nlate child 7.0 False 512\nparent 8.0\n"
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    assert result.stderr.count("cupy_pools report: pinned memory") == 1
    assert "Exception" not in result.stderr


def test_copies_from_reserved_huge_pages():
    if topology.free_huge_pages(2 * MIB) < 4:
        pytest.skip("needs four free 2 MiB pages (vm.nr_hugepages)")
    pool = install(huge_pages="2MiB", strict=True)
    host = pool.empty(COUNT + 3, np.int32)
    assert_copies_both_ways(host)
    assert pool.placement(host).huge_page_bytes == host.nbytes
