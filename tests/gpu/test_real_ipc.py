"""CUDA IPC between two real processes."""

import pickle

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

import cupy_pools
from cupy_pools import ipc

pytestmark = pytest.mark.cudamalloc

RECEIVER = """
    import pickle, cupy, numpy
    from cupy.cuda import runtime
    from cupy_pools import ipc

    with open("message", "rb") as file:
        handles, plain_handle = pickle.load(file)

    base = runtime.ipcOpenMemHandle(plain_handle)
    found = {"plain": numpy.empty(18, numpy.int32)}
    runtime.memcpy(found["plain"].ctypes.data, base, 72, runtime.memcpyDeviceToHost)
    runtime.ipcCloseMemHandle(base)

    opened = {name: ipc.open(handle) for name, handle in handles.items()}
    outliver = opened["small"].array[2:]
    opened["neighbour"].array.set(numpy.full(40, 9, numpy.int32))
    for name in handles:
        found[name] = opened[name].array.get()
        opened[name].close()
    found["outliver"] = outliver.get()
    del outliver
    with ipc.open(handles["small"]) as again:
        found["again"] = again.array.get()

    large = found.pop("large")
    print(numpy.array_equal(large, numpy.arange(25 << 20, dtype=numpy.int32)))
    with open("reply", "wb") as file:
        pickle.dump(found, file)
"""


@pytest.mark.parametrize("reserve", [0, "256MiB"])
def test_a_second_process_reads_exactly_the_right_arrays(python, tmp_path, reserve):
    pool = cupy_pools.install(cupy_pools.MemoryPool(reserve=reserve), report=False).device
    values = np.arange(1000, 1018, dtype=np.int32)
    neighbour = cupy.asarray(np.zeros(40, np.int32))
    small = cupy.asarray(values)
    large = cupy.asarray(np.arange(25 << 20, dtype=np.int32))
    assert (neighbour.nbytes, small.nbytes, large.nbytes) == (160, 72, 100 << 20)
    exports = {
        "neighbour": ipc.export(neighbour),
        "small": ipc.export(small),
        "large": ipc.export(large),
        "reversed": ipc.export(small.reshape(3, 6)[::-1, ::-2]),
        "empty": ipc.export(small[:0]),
    }
    handles = {name: export.handle for name, export in exports.items()}
    plain_handle = runtime.ipcGetMemHandle(small.data.ptr)
    (tmp_path / "message").write_bytes(pickle.dumps((handles, plain_handle)))

    # Only the exports now stand between these two and their reuse or release.
    large.data.mem.free()
    del small, large
    for size in (72, 100 << 20):
        pool.malloc(size).memset(0xFF, size)
    pool.free_all_blocks()
    cupy.cuda.Device().synchronize()

    result = python(code=RECEIVER)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
    found = pickle.loads((tmp_path / "reply").read_bytes())
    assert not np.array_equal(found["plain"], values)  # the start of the segment
    assert np.array_equal(found["small"], values)
    assert np.array_equal(found["again"], values)
    assert np.array_equal(found["outliver"], values[2:])
    assert np.array_equal(found["reversed"], values.reshape(3, 6)[::-1, ::-2])
    assert found["empty"].shape == (0,)
    assert neighbour.get().tolist() == [9] * 40

    for export in exports.values():
        export.close()
    assert (pool.used_bytes(), pool.stats().graph_bytes) == (512, 0)


def test_export_and_close_wait_for_queued_work(pool, slow_copy):
    source = cupy.asarray(np.full(18, 7, np.int32))
    array = cupy.asarray(np.zeros(18, np.int32))
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        slow_copy(source, array)
    with ipc.export(array) as export:
        assert stream.done
        with ipc.open(export.handle) as opened:
            assert opened.array.get().tolist() == [7] * 18
            with stream:
                slow_copy(opened.array, source)
        assert stream.done


def test_managed_and_foreign_memory_are_refused(cupys_pool):
    managed = cupy_pools.MemoryPool(cupy.cuda.malloc_managed)
    with pytest.raises(ValueError, match="made of ManagedMemory"):
        ipc.export(cupy.ndarray(8, cupy.uint8, managed.malloc(8)))
    with pytest.raises(ValueError, match="not a block of"):
        ipc.export(cupy.empty(8))
