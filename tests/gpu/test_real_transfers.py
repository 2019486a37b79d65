"""Staged transfers beside CuPy's own."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_pools
from cupy_pools._transfers.arrays import LEAST_BYTES

MIB = 1 << 20
NOISE = np.frombuffer(np.random.default_rng(0).bytes(200 * MIB), np.uint8) & 0x3F  # has no NaN
DTYPES = ["u1", "i2", "f2", "f4", "i8", "q", "f8", "c8", "c16", ">i4", ">f8", "M8[s]"]
LAYOUTS = {
    "C": lambda array: array,
    "F": lambda array: array.T,
    "reversed": lambda array: array[::-1],
    "strided": lambda array: array[:, ::2],
}

pytestmark = pytest.mark.needs("libcuda")


@pytest.fixture
def traffic():
    return cupy_pools.install(report=False).pinned._traffic


def outcome(call, *arguments, **keywords):
    try:
        array = call(*arguments, **keywords)
    except Exception as error:
        return type(error), str(error)
    host = cupy.ndarray.__base__.get(array) if isinstance(array, cupy.ndarray) else array
    return type(array), array.dtype.char, array.strides, array.flags.owndata, host.tobytes()


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_every_call_ends_as_on_cupy(traffic, slow_copy):
    scratch, streams = cupy.zeros(8, cupy.int32), [cupy.cuda.Stream.null, cupy.cuda.Stream.ptds]
    streams += [cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)]

    @settings(max_examples=100)
    @given(
        dtype=st.sampled_from(DTYPES).map(np.dtype),
        nbytes=st.integers(LEAST_BYTES - 9, LEAST_BYTES + 5 * MIB)
        | st.sampled_from([LEAST_BYTES, 17 * MIB]),
        rows=st.sampled_from([1, 2, 7, 1021]),
        offset=st.integers(0, 70),
        layout=st.sampled_from(["C", "C", "F", *LAYOUTS]),
        order=st.sampled_from(["A", "A", "C", "F", "K"]),
        wanted=st.sampled_from([None, None, None, "f4", "l"]),
        stream=st.sampled_from(streams),
        is_busy=st.booleans(),
    )
    def check(dtype, nbytes, rows, offset, layout, order, wanted, stream, is_busy):
        count = nbytes // dtype.itemsize // rows * rows
        whole = np.frombuffer(NOISE, dtype, count, offset).reshape(rows, -1)
        source = LAYOUTS[layout](whole)

        def upload():
            return cupy.asarray(source, wanted, order)

        def download(**options):
            return LAYOUTS[layout](cupy.asarray(whole)).get(stream, **options)

        def fill():
            array = cupy.empty(source.shape, dtype, "F" if order == "F" else "C")
            array.set(source, stream)
            return array

        def outcomes():
            with stream:
                if is_busy:
                    slow_copy.func(20_000_000, scratch, scratch)
                out = np.empty(source.shape, dtype, "F" if order == "F" else "C")
                downloads = outcome(download, order=order), outcome(download, out=out)
                return outcome(upload), *downloads, outcome(fill)

        ours = outcomes()
        with cupy_pools.install(transfers=False):
            differ = [one != other for one, other in zip(ours, outcomes(), strict=True)]
        assert not any(differ)

    check()
    assert min(traffic.up.transfers, traffic.down.transfers) > 50


@pytest.mark.parametrize("is_on_legacy", [False, True])
def test_an_upload_waits_for_no_earlier_work(traffic, slow_copy, is_on_legacy):
    source, scratch = NOISE.copy(), cupy.zeros(8, cupy.int32)
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    gc.collect()  # releasing the pools of earlier tests would wait for the device
    with cupy.cuda.Stream() as stream:
        with cupy.cuda.Stream.null if is_on_legacy else stream:
            slow_copy.func(4_000_000_000, scratch, scratch)
            earlier = cupy.cuda.get_current_stream().record()
        array = cupy.asarray(source)
        assert not earlier.done
        source[:] = 0
        assert np.array_equal(array.get(), NOISE)
    assert (traffic.up.bytes, traffic.down.bytes) == (NOISE.nbytes, NOISE.nbytes)


@pytest.mark.parametrize("transfers", [False, True])
@pytest.mark.parametrize("nbytes", [LEAST_BYTES, 64 * MIB])
def test_set_waits_for_earlier_work_as_on_cupy(slow_copy, transfers, nbytes):
    cupy_pools.install(report=False, transfers=transfers)
    array, scratch = cupy.empty(nbytes, cupy.uint8), cupy.zeros(8, cupy.int32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        slow_copy(scratch, scratch)
        earlier = stream.record()
        array.set(NOISE[:nbytes])
        assert earlier.done


def test_a_download_sees_the_streams_earlier_work(traffic, slow_copy):
    ones, array = cupy.ones(4 * MIB, cupy.int32), cupy.zeros(4 * MIB, cupy.int32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        slow_copy(ones, array)
    assert cupy.asnumpy(array, stream).min() == traffic.down.transfers == 1


@pytest.mark.parametrize("name", ["asarray", "get", "set"])
def test_a_capture_refuses_them_and_survives(traffic, name):
    host, array = NOISE[:LEAST_BYTES], cupy.empty(LEAST_BYTES, cupy.uint8)
    calls = {
        "asarray": lambda: cupy.asarray(host),
        "get": array.get,
        "set": lambda: array.set(host),
    }
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="capturing"):
            calls[name]()
        stream.end_capture().launch()
        stream.synchronize()


@pytest.mark.parametrize("transfers", [False, True])
def test_set_leaves_a_strict_capture_on_another_stream_whole(transfers):
    cupy_pools.install(report=False, transfers=transfers)
    array = cupy.empty(LEAST_BYTES, cupy.uint8)
    capturing, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    capturing.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        array.set(NOISE[:LEAST_BYTES], other)
    finally:
        capturing.end_capture()
    assert np.array_equal(array.get(other), NOISE[:LEAST_BYTES])


def test_new_threads_transfer_side_by_side(traffic):
    def round_trips(offset):
        values = NOISE[offset : offset + 70 * MIB]
        with cupy.cuda.Stream.ptds:
            return all(np.array_equal(cupy.asarray(values).get(), values) for _ in range(3))

    array = cupy.asarray(NOISE)
    with ThreadPoolExecutor(1) as without_a_context:
        assert np.array_equal(without_a_context.submit(array.get).result(), NOISE)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(round_trips, range(4)))
    assert (traffic.up.transfers, traffic.down.transfers) == (13, 13)


def test_a_pinned_limit_below_the_array(slow_copy):
    pinned = cupy_pools.PinnedMemoryPool(limit="16MiB")
    cupy_pools.install(pinned=pinned, report=False)
    scratch = cupy.zeros(8, cupy.int32)
    slow_copy(scratch, scratch)
    assert np.array_equal(cupy.asarray(NOISE).get(), NOISE)
    assert pinned._traffic.up.bytes == pinned._traffic.down.bytes == NOISE.nbytes
    assert pinned.stats().peak_reserved_bytes <= 16 * MIB


def test_pinned_and_managed_memory_go_to_cupy(traffic):
    pinned = cupy.get_default_pinned_memory_pool().empty(LEAST_BYTES, np.uint8)
    pinned[:] = 3
    assert cupy.asarray(pinned).get(out=pinned).min() == 3
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        assert np.array_equal(cupy.asarray(NOISE[:LEAST_BYTES]).get(), NOISE[:LEAST_BYTES])
    assert (traffic.up.transfers, traffic.down.transfers) == (0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux: forks, and sends a signal")
def test_ctrl_c_a_fork_and_an_exit_in_mid_transfer(python):
    code = """
        import os, signal, threading, numpy as np
        from cupy import asarray, asnumpy
        import cupy_pools
        cupy_pools.install()
        values = np.arange(20_000_000)

        def for_ever():
            while True:
                asnumpy(asarray(values))

        result = asnumpy(asarray(values))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(1, 20):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay / 2000)
                for_ever()
            except KeyboardInterrupt:
                assert np.array_equal(asnumpy(asarray(values)), values)
        if (child := os.fork()) == 0:
            is_whole = np.array_equal(result, values)
            result[:] = 0
            os._exit(not is_whole)
        assert os.waitpid(child, 0)[1] == 0 and np.array_equal(result, values)
        threading.Thread(target=for_ever, daemon=True).start()
        asnumpy(asarray(values))
        """
    done = python(code=code)
    assert done.returncode == 0, done.stderr
    assert "from the GPU" in done.stderr
