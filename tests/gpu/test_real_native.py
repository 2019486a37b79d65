"""Thrust and a C extension on a real GPU."""

import ctypes
import threading

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime
from native.compiling import HERE, build, build_probe
from polling import comes_true

from cupy_pools._native.driver import libcuda

COUNT = 1 << 22
SIZE = 4 * COUNT


def build_sort(folder, architecture):
    options = (f"-arch=sm_{architecture}", "-std=c++17", "-Xcompiler=-fPIC,-pthread")
    path = build("nvcc", folder / "sort.so", *options, HERE.parent / "gpu/sort.cu")
    library = ctypes.PyDLL(path)
    library.sort_keys.argtypes = (
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_void_p,
        ctypes.c_int,
    )
    library.sort_keys.restype = ctypes.py_object
    library.start()
    return library.sort_keys


@pytest.fixture(scope="module")
def probe(real_gpu, tmp_path_factory):
    return build_probe(tmp_path_factory.mktemp("probe"))


def test_thrust_sort_takes_its_scratch_from_the_pool(pool, tmp_path):
    # One test, so that nvcc runs once however the tests are spread over processes.
    sort = build_sort(tmp_path, cupy.cuda.Device().compute_capability)
    shuffled = np.random.default_rng(0).permutation(COUNT).astype(np.int32)
    keys = cupy.empty(COUNT, cupy.int32)
    stream = cupy.cuda.Stream(non_blocking=True)

    def sorts(in_thread):
        keys.set(shuffled)
        cupy.cuda.Device().synchronize()
        outcome = sort(keys.data.ptr, COUNT, stream.ptr, in_thread)
        stream.synchronize()
        return outcome

    pool.set_limit(SIZE + SIZE // 2)  # a radix sort needs a second copy of the keys
    refusal = sorts(in_thread=False)
    assert refusal.startswith("bad_alloc: OutOfMemoryError: Out of memory"), refusal
    assert np.array_equal(keys.get(), shuffled)
    pool.set_limit(0)

    for in_thread in (False, True):
        pool.reset_peak()
        before = pool.stats()
        assert sorts(in_thread) == "sorted"
        after = pool.stats()
        assert after.allocations > before.allocations
        assert after.peak_live_bytes >= before.live_bytes + SIZE
        assert after.live_bytes == before.live_bytes
        assert np.array_equal(keys.get(), np.arange(COUNT))
    assert after.driver_allocations == before.driver_allocations


def test_a_cupy_streams_handle_shares_its_memory(pool, probe):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        expected = pool.malloc(SIZE).ptr
    before = cupy.cuda.get_current_stream()
    chosen = cupy.cuda.Stream().use()
    try:
        address = probe.allocate(None, SIZE, stream.ptr)
        probe.deallocate(address, stream.ptr)
        assert cupy.cuda.get_current_stream() is chosen
    finally:
        before.use()
    assert (address, pool.stats().waiting_bytes) == (expected, 0)


@pytest.mark.needs("stream ids")
def test_a_destroyed_streams_scratch_is_not_given_to_its_successor(pool, probe):
    def scratch(handle):
        address = probe.allocate(None, SIZE, handle)
        runtime.memsetAsync(address, 1, SIZE, handle)
        probe.deallocate(address, handle)
        return address

    seen = set()
    for _ in range(4):
        handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        address = scratch(handle)
        assert scratch(handle) == address
        runtime.streamDestroy(handle)
        seen.add(address)
    assert len(seen) == 4
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0


@pytest.mark.needs("captures")
def test_a_native_capture_keeps_its_scratch(pool, probe):
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    runtime.streamBeginCapture(handle, runtime.streamCaptureModeThreadLocal)
    try:
        captured = probe.allocate(None, SIZE, handle)
        runtime.memsetAsync(captured, 1, SIZE, handle)
        probe.deallocate(captured, handle)
    finally:
        graph = runtime.streamEndCapture(handle)
    later = probe.allocate(None, SIZE, handle)
    probe.deallocate(later, handle)
    assert later != captured
    assert pool.stats().graph_bytes >= SIZE
    runtime.graphDestroy(graph)
    runtime.streamDestroy(handle)
    assert comes_true(lambda: pool.stats().graph_bytes == 0, 5)


def test_native_threads_on_the_default_streams(pool, probe):
    per_thread = probe.churn(pool, SIZE, runtime.streamPerThread)
    assert [(faults, len(set(seen))) for faults, seen in per_thread] == [(0, 1)] * 4
    assert len({seen[0] for _, seen in per_thread}) == 4
    pinned = cupy.get_default_pinned_memory_pool()
    for results in (probe.churn(pool, 4096), probe.churn(pinned, 4096, fills=True)):
        assert [faults for faults, _ in results] == [0] * 4
    assert pool.used_bytes() == 0


@pytest.mark.needs("libcuda")
def test_visiting_a_device_leaves_a_new_thread_without_a_context(pool):
    def visit():
        libcuda.push_device(0)
        seen.append((libcuda.has_context(), runtime.getDevice()))
        libcuda.pop_device()
        seen.append(libcuda.has_context())

    pool.malloc(1)
    seen = []
    thread = threading.Thread(target=visit)
    thread.start()
    thread.join()
    assert seen == [(True, 0), False]
