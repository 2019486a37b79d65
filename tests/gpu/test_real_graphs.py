import gc
import threading

import cupy
import pytest
from cupy.cuda import runtime
from polling import comes_true

import cupy_pools

COUNT = 1 << 20  # 4 MiB of int32
SIZE = 4 * COUNT
MODES = {
    "global": runtime.streamCaptureModeGlobal,
    "thread-local": runtime.streamCaptureModeThreadLocal,
    "relaxed": runtime.streamCaptureModeRelaxed,
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def full(value):
    return cupy.full(COUNT, value, cupy.int32)


@pytest.fixture(scope="module", autouse=True)
def compiled_kernels(real_gpu):
    ((full(1) + 1) * 2 + full(1)).get()


@pytest.fixture(params=[True, False], ids=["non-blocking", "blocking"])
def stream(request):
    with cupy.cuda.Stream(non_blocking=request.param) as stream:
        yield stream


def values(array):
    cupy.cuda.Device().synchronize()
    return set(array.get()[:: COUNT // 64].tolist())


def graph_bytes_fall_to_zero(pool):
    return comes_true(lambda: pool.stats().graph_bytes == 0, 5)


def array_made_after_capture(stream):
    source = full(1)
    stream.begin_capture()
    result = (source + 1) * 2
    graph = stream.end_capture()
    sentinel = full(7)
    graph.launch()
    return values(sentinel), values(result)


def test_cupys_pool_lets_a_replay_overwrite_a_new_array(cupys_pool, stream):
    assert array_made_after_capture(stream) == ({2}, {4})


def test_our_pool_does_not(pool, stream):
    assert array_made_after_capture(stream) == ({7}, {4})


def test_protect_graphs_false_shares_as_cupy_does(stream):
    with cupy_pools.install(cupy_pools.MemoryPool(protect_graphs=False), report=False):
        assert array_made_after_capture(stream) == ({2}, {4})


@every_mode
@pytest.mark.needs("captures")
def test_a_dropped_input_survives_sentinels_flushes_and_replays(pool, stream, mode):
    source = full(1)
    stream.begin_capture(mode)
    source = (source + 1) * 2 + full(10)
    graph = stream.end_capture()
    for _ in range(3):
        sentinels = [full(7) for _ in range(6)]
        pool.free_all_blocks()
        graph.launch()
        assert values(source) == {14}
        assert all(values(sentinel) == {7} for sentinel in sentinels)
    assert pool.stats().graph_bytes >= 3 * SIZE
    del graph, source, sentinels
    assert graph_bytes_fall_to_zero(pool)
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0


@every_mode
@pytest.mark.needs("captures")
def test_a_cold_pool_grows_during_capture(pool, stream, mode):
    stream.begin_capture(mode)
    result, small = full(3) + 1, cupy.empty(10)
    graph = stream.end_capture()
    graph.launch()
    assert values(result) == {4}
    assert small.data.ptr
    assert (pool.stats().barriers, pool.stats().events) == (0, 0)


@pytest.mark.needs("captures")
def test_a_captured_loop_does_not_grow(pool, stream):
    state = full(0)
    stream.begin_capture()
    for _ in range(100):
        state = state + 1
    graph = stream.end_capture()
    graph.launch()
    graph.launch()
    assert values(state) == {100}
    assert pool.stats().reserved_bytes == 3 * SIZE


@pytest.mark.needs("captures")
def test_capturing_again_and_again_does_not_grow(pool, stream):
    source, captures, replaced = full(1), pool._connect().driver.captures, None
    for _ in range(50):
        stream.begin_capture()
        lifetime = captures.graph_lifetime(stream.ptr)
        result = (source + 1) * 2
        graph = stream.end_capture()
        graph.launch()
        assert values(result) == {4}
        # A busy host delays CUDA's report by several rounds. The pool must notice it unasked.
        assert replaced is None or comes_true(lambda gone=replaced: gone.ended, 5)
        replaced = lifetime
    assert pool.stats().reserved_bytes <= 10 * SIZE


@every_mode
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.needs("captures")
def test_a_warm_capture_fits_a_tight_limit(pool, stream, slow_copy, mode, busy):
    pool.set_limit(3 * SIZE)
    source = full(1)
    (source + 1) * 2
    stream.synchronize()
    if busy:
        slow_copy(source, source)
    stream.begin_capture(mode)
    result = (source + 1) * 2
    graph = stream.end_capture()
    graph.launch()
    assert values(result) == {4}
    assert pool.stats().barriers == busy


def test_a_launch_elsewhere_spares_work_queued_before_the_capture(pool, slow_copy):
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with first:
        copy = full(0)
        slow_copy(full(1), copy)
        first.begin_capture()
        full(2)
        graph = first.end_capture()
    graph.launch(second)
    assert values(copy) == {1}


def test_side_streams_and_drops_outside_the_with_block(pool):
    main, side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    source = full(1)
    cupy.cuda.Device().synchronize()
    main.begin_capture()
    side.wait_event(main.record())
    with side:
        result = (source + 1) * 2
    del source
    main.wait_event(side.record())
    graph = main.end_capture()
    sentinels = []
    for current in (cupy.cuda.get_current_stream(), main, side):
        with current:
            sentinels += [full(7), full(7)]
    cupy.cuda.Device().synchronize()
    graph.launch(main)
    assert values(result) == {4}
    assert all(values(sentinel) == {7} for sentinel in sentinels)


@pytest.mark.needs("captures")
def test_capturing_ahead_of_the_gpu_does_not_grow(pool, stream, slow_copy):
    source = full(1)
    for _ in range(8):
        slow_copy(source, source)
        stream.begin_capture()
        result = source + 1
        graph = stream.end_capture()
        graph.launch()
        assert values(result) == {2}
        del graph, result
        assert graph_bytes_fall_to_zero(pool)
    assert pool.stats().reserved_bytes <= 4 * SIZE


@pytest.mark.parametrize("ending", ["ended", "invalidated", "stream destroyed"])
@pytest.mark.needs("captures")
def test_an_aborted_capture_gives_its_memory_back(pool, ending):
    stream = cupy.cuda.Stream()
    inputs = [full(1)]
    with stream:
        stream.begin_capture()
        inputs.pop() + 1
        if ending == "invalidated":
            with pytest.raises(runtime.CUDARuntimeError):
                stream.synchronize()
            cupy.empty(10)
            with pytest.raises(runtime.CUDARuntimeError):
                stream.end_capture()
        elif ending == "ended":
            stream.end_capture()
    del stream
    gc.collect()
    assert graph_bytes_fall_to_zero(pool)
    pool.free_all_blocks()
    assert pool.stats().reserved_bytes == 0


@every_mode
@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
@pytest.mark.needs("captures")
def test_other_threads_do_not_disturb_a_capture(pool, stream, mode):
    pool.set_limit(8 * SIZE)
    finished = []

    def work():
        handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        for other in (cupy.cuda.Stream(non_blocking=True), cupy.cuda.ExternalStream(handle)):
            for step in range(1, 6):
                with other:
                    block = pool.malloc(step * SIZE)
                del block  # under the default stream, which then owes an event
                pool.stats()
        pool.free_all_blocks()
        runtime.streamDestroy(handle)
        finished.append(True)

    stream.begin_capture(mode)
    result = full(1) + 1
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    graph = stream.end_capture()
    graph.launch()
    assert finished
    assert values(result) == {2}


def test_a_graph_keeps_its_memory_when_the_pool_is_dropped(stream):
    result = full(0)
    with cupy_pools.install(report=False):
        stream.begin_capture()
        result[...] = (full(1) + 1) * 2
        graph = stream.end_capture()
    gc.collect()
    sentinels = [full(7) for _ in range(8)]
    graph.launch()
    assert values(result) == {4}
    assert all(values(sentinel) == {7} for sentinel in sentinels)
