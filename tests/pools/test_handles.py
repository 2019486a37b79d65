"""What CuPy sees of the pool, with the fast handles and with the portable ones."""

import gc
import sys

import cupy
import numpy as np
import pytest

import cupy_pools
from cupy_pools._native.adaptors import cupy_fast_handles
from cupy_pools._native.adaptors.cupy_allocator import PortableHandles
from cupy_pools._pools import cupy_handles
from cupy_pools._pools.cupy_handles import portable_pointer

MIB = 1 << 20


@pytest.fixture(autouse=True, params=["fast", "portable"])
def handles(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(
            cupy_handles, "handle_factory", lambda: PortableHandles(portable_pointer)
        )
    return request.param


class Recorder(cupy.cuda.MemoryHook):
    def __init__(self, gpu, fail_in=None):
        self.calls = []
        self.fail_in = fail_in
        gpu.memory_hooks()["recorder"] = self

    def __getattribute__(self, name):
        if not name.endswith("process"):
            return super().__getattribute__(name)

        def callback(**details):
            self.calls.append((name, details))
            if name == self.fail_in:
                raise LookupError(name)

        return callback


def test_cupy_empty(gpu, handles):
    pool = gpu.pool()
    with cupy.cuda.using_allocator(pool.malloc):
        array, other = cupy.empty((10, 100)), cupy.empty(3)
    assert isinstance(array.data.mem, cupy_fast_handles.PooledMemory) == (handles == "fast")
    assert (array.data.mem.size, array.data.mem.identity) == (8192, "Memory")
    assert (array.data + 8).ptr == array.data.mem.ptr + 8
    view = array[5:]
    assert cupy.may_share_memory(array, view)
    assert not cupy.may_share_memory(array, other)
    del array, other
    assert pool.used_bytes() == 8192
    del view
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("size", [513, np.int32(513), np.uint64(513), "513"])
def test_sizes_are_rounded_as_cupy_rounds_them(gpu, size):
    pool = gpu.pool()
    pointer = pool.malloc(size=size)
    assert type(pointer) is cupy.cuda.MemoryPointer
    assert pointer.mem.size == pool.used_bytes() == 1024


def test_size_zero_is_null_on_the_current_device(make_gpu):
    gpu = make_gpu(devices=2)
    with gpu.device(1):
        pointer = gpu.pool().malloc(0)
    assert (pointer.ptr, pointer.mem.size, pointer.device_id) == (0, 0, 1)
    assert pointer.mem.identity == "Memory"
    assert gpu.calls["malloc"] == 0


def test_free_returns_the_block_once(gpu):
    pool = gpu.pool()
    pointer = pool.malloc(100)
    pointer.mem.free()
    successor = pool.malloc(100)
    assert (pointer.mem.ptr, successor.ptr) == (0, pointer.ptr)
    pointer.mem.free()
    del pointer
    assert pool.used_bytes() == 512


def test_a_handle_holds_its_pool_exactly_as_long_as_it_lives(make_gpu):
    pool = make_gpu(4 * MIB).pool()
    core = pool._current()
    pool.malloc(100)
    before = sys.getrefcount(core)
    pointers = [pool.malloc(0), pool.malloc(100), pool.malloc(100)]
    pointers[-1].mem.free()
    assert sys.getrefcount(core) == before + 3
    with pytest.raises(MemoryError):
        pool.malloc(8 * MIB)
    del pointers
    gc.collect()
    assert sys.getrefcount(core) == before


def test_only_a_pool_makes_a_fast_handle():
    with pytest.raises(TypeError, match="only a pool"):
        cupy_fast_handles.PooledMemory.__new__(cupy_fast_handles.PooledMemory)


def test_every_hook_fires_with_cupys_arguments(gpu):
    pool, hook = gpu.pool(), Recorder(gpu)
    pointer = pool.malloc(2 * MIB - 1)
    segment = {"device_id": 0, "mem_size": 2 * MIB}
    request = {**segment, "size": 2 * MIB - 1}
    result = {"mem_ptr": pointer.ptr, "pmem_id": id(pointer.mem)}
    del pointer
    assert hook.calls == [
        ("malloc_preprocess", request),
        ("alloc_preprocess", segment),
        ("alloc_postprocess", {**segment, "mem_ptr": result["mem_ptr"]}),
        ("malloc_postprocess", {**request, **result}),
        ("free_preprocess", {**segment, **result}),
        ("free_postprocess", {**segment, **result}),
    ]


def test_hooks_get_zeros_on_failure(make_gpu):
    gpu = make_gpu(MIB)
    hook = Recorder(gpu)
    with pytest.raises(MemoryError):
        gpu.pool().malloc(2 * MIB)
    last = dict(hook.calls)
    assert last["alloc_postprocess"]["mem_ptr"] == 0
    assert last["malloc_postprocess"]["mem_ptr"] == last["malloc_postprocess"]["pmem_id"] == 0


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("step", ["malloc", "alloc", "free"])
def test_a_raising_hook_loses_nothing(gpu, step, when):
    pool = gpu.pool()
    Recorder(gpu, fail_in=f"{step}_{when}process")
    with pytest.raises(LookupError):
        pool.malloc(2 * MIB).mem.free()
    pool.free_all_blocks()
    assert (pool.used_bytes(), gpu.allocated) == (0, [0])


def test_an_upstream_allocator_is_forwarded_to(gpu):
    class Managed(cupy.cuda.ManagedMemory):
        def __init__(self, size):
            self.segment = gpu.malloc(size)
            self.size = size

        def prefetch(self, stream):
            return self.size, stream

    class Pointer:
        def __init__(self, size):
            self.mem = Managed(size)
            self.ptr = self.mem.segment.ptr

    memory = gpu.pool(Pointer).malloc(100).mem
    assert memory.identity == "ManagedMemory"
    assert memory.prefetch("stream") == (2 * MIB, "stream")
    assert callable(memory.advise)
    assert not hasattr(gpu.pool().malloc(100).mem, "prefetch")


def test_an_upstream_pool_gets_memory_back_only_after_a_barrier(gpu):
    upstream = gpu.pool()
    pool = gpu.pool(upstream.malloc)
    with gpu.stream():
        pool.malloc(4 * MIB)
    pool.free_all_blocks()
    assert (upstream.used_bytes(), gpu.calls["barrier"]) == (0, 1)


def test_cuda_errors_of_an_upstream_allocator(gpu):
    def failing_with(status):
        def allocator(size):
            raise cupy.cuda.runtime.CUDARuntimeError(status)

        return gpu.pool(allocator)

    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        failing_with(2).malloc(1)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
        failing_with(700).malloc(1)


def test_record_stream_takes_views(gpu):
    pool, reader = gpu.pool(), gpu.stream()
    with cupy.cuda.using_allocator(pool.malloc):
        array = cupy.empty(MIB, cupy.uint8)
        cupy_pools.record_stream(cupy.empty(0), reader)
    cupy_pools.record_stream(array[10:20], reader)
    del array
    assert pool.stats(0).waiting_bytes == MIB


def test_an_exit_inside_a_free_does_not_end_the_process_there(python):
    result = python(
        code="""
        import sys
        from simulated import SimulatedGpu
        gpu = SimulatedGpu()
        pointer = gpu.pool().malloc(512)
        gpu.current_stream = lambda device: sys.exit(3)
        del pointer
        print("went on")
        """
    )
    assert (result.stdout, "SystemExit" in result.stderr) == ("went on\n", True), result.stderr
