"""Races between streams. Each program returns whether its data survived."""

import threading
import time
import warnings

import cupy
import pytest

import cupy_pools

COUNT = 16 << 20  # 64 MiB of int32


def full(value, count=COUNT):
    return cupy.full(count, value, cupy.int32)


def stream():
    return cupy.cuda.Stream(non_blocking=True)


def intact(copy):
    cupy.cuda.Device().synchronize()
    return bool((copy == 1).all())


def dropped_under_a_second_stream(slow_copy, count):
    first, second = stream(), stream()
    with first:
        arrays, copy = [full(1, count)], full(0, count)
    first.synchronize()
    with second:
        slow_copy(arrays.pop(), copy)
    with first:
        full(2, count)
    return intact(copy)


def dropped_under_the_default_stream(slow_copy, count):
    first = stream()
    with first:
        arrays, copy = [full(1, count)], full(0, count)
    first.synchronize()
    slow_copy(arrays.pop(), copy)
    with first:
        for _ in range(20):
            full(2, count)
            time.sleep(0.001)
    return intact(copy)


def handle_recycled_with_work_pending(slow_copy, count):
    # Streams that share a hardware queue run in order by luck, so try a few.
    for _ in range(4):
        copy = full(0, count)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream():
            slow_copy(full(1, count), copy)
        with cupy.cuda.Stream():
            full(2, count)
        if not intact(copy):
            return False
    return True


RACES = [
    dropped_under_a_second_stream,
    dropped_under_the_default_stream,
    handle_recycled_with_work_pending,
]


# Whether the third one bites depends on which handle the driver picks.
@pytest.mark.parametrize("race", RACES[:2])
def test_cupys_pool_corrupts(cupys_pool, slow_copy, race):
    assert not race(slow_copy, COUNT)


@pytest.mark.parametrize("count", [1024, 10_000, COUNT])
@pytest.mark.parametrize("race", RACES)
def test_our_pool_does_not(pool, slow_copy, race, count):
    assert race(slow_copy, count)


@pytest.mark.parametrize("recorded", [False, True])
def test_record_stream_covers_a_drop_after_the_with_block(pool, slow_copy, recorded):
    array, copy, reader = full(1), full(0), stream()
    cupy.cuda.Device().synchronize()
    with reader:
        slow_copy(array, copy)
    if recorded:
        cupy_pools.record_stream(array[5:9], reader)
    del array
    full(2)
    assert intact(copy) == recorded


def test_a_waiting_block_returns_once_the_stream_has_passed(pool, slow_copy):
    array, copy, reader = full(1), full(0), stream()
    address = array.data.ptr
    with reader:
        slow_copy(array, copy)
        del array
    assert pool.stats().waiting_bytes == 4 * COUNT
    reader.synchronize()
    assert full(2).data.ptr == address


def test_running_out_waits_for_the_second_stream(pool, slow_copy):
    pool.set_limit(8 * COUNT)
    arrays, copy = [full(1)], full(0)
    cupy.cuda.Device().synchronize()
    with stream():
        slow_copy(arrays.pop(), copy)
    full(2)
    pool.set_limit(0)
    assert intact(copy)


@pytest.mark.whole_card
def test_the_barrier_works_on_a_full_card(pool, slow_copy):
    source, copy, reader = full(1), full(0), stream()
    cupy.cuda.Device().synchronize()
    filler, size = [], 1 << 36
    while size >= 512:
        try:
            filler.append(cupy.cuda.Memory(size))
        except cupy.cuda.runtime.CUDARuntimeError:
            size //= 2
    with reader:
        slow_copy(source, copy)
    pool._current().streams.driver.barrier(0)
    assert reader.done


def test_a_recycled_handle_reuses_its_memory(pool):
    handles = set()
    for _ in range(100):
        with stream():
            handles.add(cupy.cuda.get_current_stream().ptr)
            full(1, 1 << 19)  # under 256 MiB in all: from there on, streams share
    assert pool.stats().driver_allocations == len(handles)


def test_a_foreign_stream_wrapped_again_and_again_does_not_grow(pool):
    handle = cupy.cuda.runtime.streamCreate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for _ in range(10):
            with cupy.cuda.ExternalStream(handle):
                full(1)
    cupy.cuda.runtime.streamDestroy(handle)
    assert pool.stats().driver_allocations == 1


@pytest.mark.parametrize("name", ["ptds", "null"])
def test_default_streams_of_two_threads(pool, slow_copy, name):
    default = getattr(cupy.cuda.Stream, name)
    copy = full(0, 10_000)
    cupy.cuda.Device().synchronize()

    def on_own_default_stream(work):
        def run():
            with default:
                work()

        thread = threading.Thread(target=run)
        thread.start()
        thread.join()

    with default:
        slow_copy(full(1, 10_000), copy)
    on_own_default_stream(lambda: full(2, 10_000))
    assert intact(copy)


def test_a_free_in_a_host_callback(pool):
    worker = stream()
    with worker:
        arrays = [full(1)]
    worker.launch_host_func(list.clear, arrays)
    worker.synchronize()
    assert pool.used_bytes() == 0
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0
