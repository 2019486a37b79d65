"""When a pool on segments lets blocks cut any hole. Sizes are in MiB."""

import random

import pytest
from simulated import ReplayGpu

from cupy_pools._backings import trust

pytestmark = [pytest.mark.segments, pytest.mark.cudamalloc]

MIB = 1 << 20


@pytest.fixture
def gpu(make_gpu):
    return make_gpu(1000 * MIB, granularity=2 * MIB)


def step(pool):
    """There is no room for the segments of both halves."""
    assert len([pool.malloc(100 * MIB) for _ in range(8)]) == 8
    pool.malloc(800 * MIB)


def settled_pool(gpu, **options):
    pool = gpu.pool(**options)
    for _ in range(5):
        step(pool)
    return pool


def driver_calls(gpu):
    return gpu.calls["malloc"] + gpu.calls["free"]


@pytest.mark.parametrize("limit", [0, 850 * MIB])
def test_a_tight_loop_comes_to_split_one_segment(gpu, limit):
    pool = settled_pool(gpu, limit=limit)
    gpu.calls.clear()
    step(pool)
    assert not gpu.calls


def test_a_size_from_outside_the_loop_pins_none_of_its_segments(gpu):
    pool = settled_pool(gpu)
    result = pool.malloc(60 * MIB)
    pool.free_all_blocks()
    assert gpu.allocated[0] == result.mem.size


def test_a_loop_that_splitting_would_break_goes_on_trading(gpu):
    """Cut from the large segment, `kept` would leave no room for the next large block."""
    pool = gpu.pool()
    for _ in range(12):
        pool.malloc(800 * MIB)
        early, kept = pool.malloc(300 * MIB), pool.malloc(120 * MIB)
        del early
        pool.malloc(870 * MIB)
        del kept
    assert pool.stats().peak_live_bytes == 990 * MIB


def test_a_graph_gets_no_part_of_a_segment_that_a_loop_needs_whole(make_gpu):
    gpu = make_gpu(1100 * MIB, granularity=2 * MIB)
    pool = gpu.pool()
    with gpu.stream() as stream:
        for _ in range(6):
            pool.malloc(1000 * MIB)
            assert len([pool.malloc(50 * MIB) for _ in range(16)]) == 16
        before = gpu.calls["malloc"]
        stream.begin_capture()
        pool.malloc(50 * MIB)
        graph = stream.end_capture()
        assert pool.malloc(1000 * MIB).ptr
        assert gpu.calls["malloc"] <= before + 1
    del graph


def test_a_loop_that_flushes_asks_for_few_segments(make_gpu):
    gpu = make_gpu(8000 * MIB, granularity=2 * MIB)
    pool = gpu.pool()
    for _ in range(6):
        gpu.calls.clear()
        pool.malloc(800 * MIB)
        assert len([pool.malloc(20 * MIB) for _ in range(30)]) == 30
        pool.free_all_blocks()
    assert driver_calls(gpu) == 2


def shuffled_step(pool, rng):
    sizes = [int(rng.uniform(1, 100) * MIB) for _ in range(rng.randint(1, 6))]
    for address in [pool.allocate(size) for size in sizes]:
        pool.deallocate(address)


@pytest.mark.parametrize(("capacity", "splits"), [(600, False), (1000, True)])
def test_a_job_that_never_repeats_splits_only_with_room_to_spare(capacity, splits):
    pool, rng = ReplayGpu(capacity * MIB, 1).raw_pool(backing="malloc"), random.Random(0)
    pool.deallocate(pool.allocate(560 * MIB))
    for _ in range(200):
        shuffled_step(pool, rng)
    assert pool._current().heap.is_trusting == splits


def test_the_log_wraps_and_rehearsing_stays_cheap(monkeypatch):
    looked_at, past = [], trust.Past

    def counting_past(request):
        looked_at.append(past(request))
        return looked_at[-1]

    pool, rng = ReplayGpu(1000 * MIB, 1).raw_pool(backing="malloc"), random.Random(0)
    for _ in range(17_000):
        pool.deallocate(pool.allocate(900 * MIB))
    monkeypatch.setattr(trust, "Past", counting_past)
    for _ in range(100):
        shuffled_step(pool, rng)
        pool.deallocate(pool.allocate(900 * MIB))
    assert 0 < len(looked_at) < pool.stats().driver_allocations / 4
    for _ in range(20):
        for sizes in ([100] * 8, [900]):
            before = pool.stats().driver_allocations
            for address in [pool.allocate(size * MIB) for size in sizes]:
                pool.deallocate(address)
    assert pool.stats().driver_allocations == before


@pytest.mark.parametrize("debug", [False, True])
def test_a_forecast_may_drop_a_block_of_a_stream_that_it_never_uses(make_gpu, debug):
    gpu = make_gpu(4000 * MIB, granularity=2 * MIB)
    pool = gpu.pool(debug=debug)

    def period():
        for size in range(100, 140, 2):  # too large to stay in the quarantine
            pool.malloc(size * MIB)
            pool.free_all_blocks()

    period()
    first = pool.malloc(70 * MIB)
    period()
    with gpu.stream():
        second = pool.malloc(70 * MIB)
    period()
    del first  # so the forecast expects `second` to go a period from now
    period()
    pool.check()
    assert pool.stats().live_bytes == second.mem.size
