"""The arena on the simulated device: what it promises, how it grows, and what it gives back."""

import gc
import itertools
import json
import os
import random
import warnings

import pytest
from job_shapes import SHAPES, Job, live_peak, log_uniform
from simulated import ReplayGpu

import cupy_pools
from cupy_pools._native.core.snapshots import segment_ranges
from cupy_pools._traces.replay import replay_events

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNIT = 32 * MIB


@pytest.fixture
def gpu(make_gpu):
    return make_gpu(32 * UNIT, granularity=2 * MIB)


def extent(pointer):
    return pointer.ptr, pointer.ptr + pointer.mem.size


def pages_in_use(gpu, live):
    spans = [extent(pointer) for pointer in live]
    return {
        page
        for at, page in gpu.virtual_memory(0).mapped.items()
        if any(start < at + page.size and at < end for start, end in spans)
    }


def bytes_in_idle_pages(gpu, live):
    """Count from the driver's own mappings, not from the pool's books."""
    used = pages_in_use(gpu, live)
    return sum(page.size for page in gpu.virtual_memory(0).handles.values() if page not in used)


@pytest.mark.parametrize("options", [{}, {"reserve": "60%"}, {"growth": "20%"}])
@pytest.mark.parametrize("seed", range(6))
def test_idle_pages_and_free_memory_always_serve_a_request(gpu, use, options, seed):
    pool, rng, live = gpu.pool(backing="vmm", **options), random.Random(seed), []
    streams = [gpu.null, gpu.stream(), gpu.stream()][: 1 + seed % 3]
    for step in range(150):
        obtainable = bytes_in_idle_pages(gpu, live) + gpu.free_memory()
        with rng.choice(streams):
            if step % 15 == 14 and obtainable:
                use(pool, obtainable)
            elif rng.random() < 0.6 and obtainable >= 16 * MIB:
                live.append(use(pool, int(log_uniform(rng, 4 * KIB, obtainable // 2))))
            elif live:
                del live[rng.randrange(len(live))]
    for pointer in live:
        gpu.virtual_memory(0).check_use(*extent(pointer))
    pool.check()
    del pointer, live
    pool.free_all_blocks()
    assert (gpu.allocated, gpu.virtual_memory(0).reserved) == ([0], {})


@pytest.mark.parametrize("options", [{}, {"reserve": 15 * UNIT}, {"growth": 5 * UNIT}])
@pytest.mark.parametrize("seed", range(3))
def test_idle_pages_and_the_room_under_a_limit_always_serve_a_request(gpu, use, options, seed):
    limit = 20 * UNIT + 512
    pool, rng, live = gpu.pool(backing="vmm", limit=limit, **options), random.Random(seed), []
    streams = [gpu.null, gpu.stream(), gpu.stream()][: 1 + seed]
    for step in range(150):
        pages, used = gpu.virtual_memory(0).mapped.items(), pages_in_use(gpu, live)
        obtainable = limit - sum(
            min(at + page.size, start + length) - at
            for start, length in segment_ranges(pool._current())
            for at, page in pages
            if start <= at < start + length and page in used
        )
        with rng.choice(streams):
            if step % 15 == 14 and obtainable:
                use(pool, obtainable)
            elif rng.random() < 0.6 and obtainable >= 16 * MIB:
                live.append(use(pool, int(log_uniform(rng, 32 * KIB, obtainable // 2))))
            elif live:
                del live[rng.randrange(len(live))]
    assert pool.stats().peak_reserved_bytes <= limit


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_fits_in_three_per_cent_more_than_its_peak(shape):
    for seed in range(8):
        events = SHAPES[shape](seed, 16 * GIB)
        room = int(1.03 * live_peak(events))
        assert replay_events(events, room, backing="vmm").failure is None, seed


def test_small_survivors_among_temporaries_strand_no_large_page():
    """Packing all arrays into one range, as PyTorch does, would be faster but fail here."""
    job, rng, temporaries, kept = Job(), random.Random(0), [], 0.0
    job.free(job.alloc(4000))
    for _ in range(60):
        temporaries.append(job.alloc(rng.uniform(20, 60)))
        job.alloc(size := rng.uniform(1, 4))
        kept += size
    job.free(*temporaries)
    job.alloc(4096 - kept)
    events = job.scaled(4 * GIB, 512)
    assert replay_events(events, int(1.03 * live_peak(events)), backing="vmm").failure is None


def strand_a_reserve(gpu, use, backing):
    pool = gpu.pool(backing=backing, reserve=gpu.capacity)
    return pool, [use(pool, 4 * UNIT) for _ in range(8)][::2]


def test_pages_leave_the_holes_between_survivors(gpu, use):
    pool, survivors = strand_a_reserve(gpu, use, "vmm")
    addresses = [pointer.ptr for pointer in survivors]
    assert use(pool, 16 * UNIT).mem.size == 16 * UNIT
    for address in addresses:
        gpu.touch(gpu.array(address, 4 * UNIT))


def test_a_small_reserve_on_a_large_card_has_small_pages(make_gpu):
    pool = make_gpu(140 * GIB).pool(backing="vmm", limit=GIB, reserve=GIB)
    _survivors = [pool.malloc(GIB // 8) for _ in range(8)][::2]
    assert pool.malloc(GIB // 2).mem.size == GIB // 2


def test_segments_say_when_pages_would_have_served(gpu, use):
    pool, _survivors = strand_a_reserve(gpu, use, "malloc")
    with pytest.raises(MemoryError, match="backing='vmm'"):
        pool.malloc(16 * UNIT)
    for has_virtual_memory, size in ((True, 16 * UNIT + 512), (False, 16 * UNIT)):
        gpu.has_virtual_memory = has_virtual_memory
        with pytest.raises(MemoryError) as refusal:
            pool.malloc(size)
        assert "vmm" not in str(refusal.value)


def test_trim_gives_back_the_pages_of_holes(gpu, use):
    pool, survivors = strand_a_reserve(gpu, use, "vmm")
    assert pool.trim(keep=8 * UNIT) == 8 * UNIT
    assert pool.trim() == 8 * UNIT
    assert gpu.allocated[0] == pool.stats().reserved_bytes == len(survivors) * 4 * UNIT


def test_trim_gives_back_the_pages_beyond_a_block(make_gpu):
    gpu = make_gpu(80 * GIB, granularity=2 * MIB)
    pool = gpu.pool(backing="vmm")
    pool.malloc(16 * UNIT)
    kept = pool.malloc(13 * UNIT - MIB)
    assert pool.trim() > 2 * UNIT
    assert bytes_in_idle_pages(gpu, [kept]) == 0
    gpu.touch(gpu.array(kept.ptr, kept.mem.size))


def test_small_survivors_pin_only_their_own_small_pages(make_gpu):
    gpu = make_gpu(80 * GIB, granularity=2 * MIB)
    pool = gpu.pool(backing="vmm")
    survivors = [pool.malloc(512 * KIB) for _ in range(1024)][::64]
    pool.free_all_blocks()
    assert gpu.allocated[0] == len(survivors) * 2 * MIB


def test_small_arrays_share_the_last_pages_of_the_card(make_gpu):
    gpu = make_gpu(8 * GIB, granularity=2 * MIB)
    pool = gpu.pool(backing="vmm")
    live = [pool.malloc(512 * KIB) for _ in range(256)]
    live.append(pool.malloc(gpu.free_memory() - 6 * MIB))
    with pytest.raises(MemoryError):
        live.extend(pool.malloc(64 * KIB) for _ in itertools.count())
    assert pool.used_bytes() == gpu.capacity


@pytest.mark.parametrize("limit", [MIB, 8 * MIB, 128 * MIB])
def test_small_arrays_under_a_limit_do_not_take_a_page_each(gpu, limit):
    pool, live = gpu.pool(backing="vmm", limit=limit), []
    with pytest.raises(MemoryError):
        live.extend(pool.malloc(32 * KIB) for _ in itertools.count())
    assert pool.used_bytes() > 0.9 * limit
    assert gpu.allocated[0] <= limit + 14 * MIB


def test_growth_keeps_to_a_lowered_limit(gpu, use):
    pool = gpu.pool(backing="vmm")
    _kept = use(pool, 8 * UNIT)
    use(pool, 8 * UNIT)
    pool.set_limit(10 * UNIT)
    with pytest.raises(MemoryError):
        pool.malloc(9 * UNIT)


def test_a_failed_look_at_pages_does_not_hide_the_error_of_segments(gpu, use):
    def unavailable(device):
        raise RuntimeError("cuMemGetAllocationGranularity failed")

    pool, _survivors = strand_a_reserve(gpu, use, "malloc")
    gpu.virtual_memory = unavailable
    with pytest.raises(MemoryError):
        pool.malloc(16 * UNIT)


def test_a_graphs_pages_stay_mapped(gpu, use):
    pool = gpu.pool(backing="vmm", reserve=gpu.capacity)
    with gpu.stream() as stream:
        stream.begin_capture()
        start, end = extent(use(pool, 4 * UNIT))
        graph = stream.end_capture()
    pool.free_all_blocks()
    gpu.virtual_memory(0).check_use(start, end)
    assert gpu.allocated[0] == 4 * UNIT
    del graph
    pool.free_all_blocks()
    assert gpu.allocated[0] == 0


def test_a_drifting_array_keeps_its_pages(gpu, use):
    pool = gpu.pool(backing="vmm")
    first = use(pool, 24 * UNIT).ptr
    assert [use(pool, size).ptr for size in (26 * UNIT + MIB, 18 * UNIT)] == [first, first]
    assert (gpu.allocated[0], gpu.calls["release"]) == (26 * UNIT + 2 * MIB, 0)


def test_the_counters_are_the_drivers(gpu, use):
    pool, survivors = strand_a_reserve(gpu, use, "vmm")
    use(pool, 16 * UNIT)
    stats, pages = pool.stats(), gpu.virtual_memory(0)
    assert (stats.page_creations, stats.page_maps) == (gpu.calls["create"], gpu.calls["map"])
    assert (stats.views, stats.page_releases, stats.page_unmaps) == (1, 0, 0)
    pool.trim()
    stats = pool.stats()
    assert stats.page_creations - stats.page_releases == len(pages.handles) > len(survivors)
    assert (stats.page_maps - stats.page_unmaps, stats.views) == (len(pages.mapped), 0)


def test_arrays_that_are_small_for_the_card_get_one_page_each(make_gpu):
    pool = make_gpu(4 * GIB, granularity=2 * MIB).pool(backing="vmm")
    live = [pool.malloc(12 * MIB) for _ in range(300)]
    assert pool.stats().page_creations == len(live)
    del live[::2]
    assert pool.malloc(2 * GIB).mem.size == 2 * GIB


def test_free_bytes_counts_what_can_be_stitched(gpu, use):
    pool, _survivors = strand_a_reserve(gpu, use, "vmm")
    assert use(pool, pool.free_bytes()).mem.size == 16 * UNIT


def test_max_idle_gives_pages_back(gpu, use):
    pool = gpu.pool(backing="vmm", max_idle=2 * UNIT)
    use(pool, 20 * UNIT)
    for _ in range(10_000):
        pool.malloc(UNIT)
    assert gpu.allocated[0] <= 3 * UNIT


def test_a_program_that_flushes_all_the_time_gets_larger_pages(make_gpu):
    gpu = make_gpu(4 * GIB, granularity=2 * MIB)
    pool, creations = gpu.pool(backing="vmm"), []
    for _ in range(10):
        gpu.calls.clear()
        assert len([pool.malloc(GIB) for _ in range(3)]) == 3
        pool.free_all_blocks()
        assert gpu.allocated == [0]
        creations.append(gpu.calls["create"])
    assert 6 * max(creations[2:]) <= creations[0]


@pytest.mark.parametrize("size", [8 * MIB, 64 * MIB, GIB, 8 * GIB])
def test_filling_the_card_takes_few_pages(make_gpu, size):
    gpu = make_gpu(80 * GIB, granularity=2 * MIB)
    pool, live = gpu.pool(backing="vmm"), []
    with pytest.raises(MemoryError):
        live.extend(pool.malloc(size) for _ in itertools.count())
    assert len(live) == gpu.capacity // size
    assert gpu.calls["create"] <= max(2 * len(live), 2048)


def test_unmapping_without_a_barrier_would_be_noticed(gpu, use):
    pool = gpu.pool(backing="vmm")
    use(pool, UNIT)
    gpu.barrier = lambda device: None
    pool.free_all_blocks()
    assert "unmapped under" in gpu.violations.pop()


def test_one_barrier_serves_a_whole_release(gpu, use):
    pool = gpu.pool(backing="vmm")
    assert len([use(pool, UNIT) for _ in range(10)]) == 10
    pool.free_all_blocks()
    assert (gpu.calls["barrier"], gpu.calls["unmap"], gpu.allocated) == (1, 1, [0])


def test_pages_that_a_barrier_has_passed_need_no_other(gpu, use):
    pool = gpu.pool(backing="vmm")
    use(pool, 30 * UNIT)
    assert [pool.trim(keep=count * UNIT) for count in (20, 10)] == [10 * UNIT] * 2
    assert gpu.calls["barrier"] == 1
    use(pool, 10 * UNIT)
    pool.trim()
    assert gpu.calls["barrier"] == 2


def test_the_last_array_of_a_dead_pool_waits_for_its_kernels(gpu, use):
    pointer = use(gpu.pool(backing="vmm"), UNIT)
    del pointer
    gc.collect()
    assert (gpu.allocated, gpu.calls["barrier"]) == ([0], 1)


def read_by_a_peer(make_gpu, count):
    gpu = make_gpu(32 * UNIT, devices=2)
    gpu.has_peer_access = True
    pool = gpu.pool(backing="vmm")
    pointers = [pool.malloc(20 * UNIT // count) for _ in range(count)]
    arrays = [gpu.array(pointer.ptr, pointer.mem.size) for pointer in pointers]
    with gpu.device(1):
        for array in arrays:
            gpu.touch(array, announced=False)
    return gpu, pool


def test_a_release_waits_once_for_each_peer(make_gpu):
    gpu, pool = read_by_a_peer(make_gpu, 10)
    assert (pool.trim(), gpu.calls["barrier"]) == (20 * UNIT, 2)


def test_a_dead_pool_waits_for_peers(make_gpu):
    gpu = read_by_a_peer(make_gpu, 1)[0]
    gc.collect()
    assert gpu.allocated == [0, 0]


def test_an_interrupted_wait_for_a_peer_loses_no_page(make_gpu):
    gpu, pool = read_by_a_peer(make_gpu, 1)
    gpu.fail("barrier", 1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.trim()
    assert (pool.trim(), gpu.allocated) == (20 * UNIT, [0, 0])


def test_a_hopeless_request_takes_no_page(gpu):
    with pytest.raises(MemoryError):
        gpu.pool(backing="vmm").malloc(33 * UNIT)
    assert gpu.calls["create"] == 0


def test_memory_hooks_see_each_growth(gpu):
    sizes = []

    class Hook:
        def alloc_postprocess(self, mem_size, **_):
            sizes.append(mem_size)

        def __getattr__(self, name):
            return lambda **_: None

    pool = gpu.pool(backing="vmm")
    gpu.memory_hooks()["sizes"] = Hook()
    for size in (512, 20 * UNIT, 24 * UNIT):
        pool.malloc(size)
    assert sizes == [2 * MIB, 20 * UNIT, 4 * UNIT]


@pytest.mark.linux("forks")
def test_a_forked_child_unmaps_nothing(gpu):
    pointer = gpu.pool(backing="vmm").malloc(UNIT)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        del pointer
        gc.collect()
        os._exit(len(gpu.violations))
    assert os.waitpid(child, 0)[1] == 0


def test_a_device_without_it_names_the_alternative(gpu):
    gpu.has_virtual_memory = False
    with pytest.raises(RuntimeError, match="backing='malloc'"):
        gpu.pool(backing="vmm").malloc(1)


@pytest.mark.parametrize("options", [{"backing": "pages"}, {"backing": None}])
def test_an_unknown_backing_is_refused(options):
    with pytest.raises(ValueError, match="is not 'auto', 'malloc' or 'vmm'"):
        cupy_pools.MemoryPool(**options)


def test_an_allocator_excludes_it(gpu):
    with pytest.raises(ValueError, match="both say where"):
        gpu.pool(gpu.malloc, backing="vmm")


def test_replay_takes_the_backing(python, tmp_path):
    events = [{"format": "cupy-pools-trace", "version": 1}]
    events += [{"op": "alloc", "id": index, "size": 4 * UNIT} for index in range(8)]
    events += [{"op": "free", "id": index} for index in range(0, 8, 2)]
    events += [{"op": "alloc", "id": 8, "size": 16 * UNIT}]
    (tmp_path / "job.jsonl").write_text("".join(json.dumps(line) + "\n" for line in events))
    replay = f"-m cupy_pools replay job.jsonl --capacity {32 * UNIT} --reserve 100%".split()
    on_segments = python(*replay, "--backing", "malloc")
    assert (on_segments.returncode, "backing='vmm'" in on_segments.stdout) == (1, True)
    assert python(*replay, "--backing", "vmm").returncode == 0


def test_under_a_launcher_it_warns_once_and_its_pages_cannot_leave(python):
    code = """
        from simulated import SimulatedGpu
        gpu = SimulatedGpu()
        kept = [gpu.pool(backing="vmm").malloc(size) for size in (512, 1 << 25)]
        print({page.is_exportable for page in gpu.virtual_memory(0).handles.values()})
    """
    launched = python(code=code, OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
    assert (launched.stdout, launched.stderr.count("communication buffers")) == ("{False}\n", 1)
    alone = python(code=code)
    assert (alone.stdout, alone.stderr) == ("{True}\n", "")


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_second_stream_causes_no_wait_while_the_card_has_room(make_gpu, is_capturing):
    gpu = make_gpu(16 * GIB, granularity=2 * MIB)
    pool = gpu.pool(backing="vmm")
    live = [pool.malloc(16 * GIB - 500 * MIB)]
    with gpu.stream() as stream:
        if is_capturing:
            stream.begin_capture()
        live += [pool.malloc(8 * MIB) for _ in range(20)]
        if is_capturing:
            stream.end_capture()
    assert gpu.calls["barrier"] == 0


def test_survivors_of_flushes_keep_few_addresses_reserved():
    gpu, results = ReplayGpu(4 * GIB, 1), []
    pool = gpu.pool(backing="vmm")
    for _ in range(200):
        results.append([pool.malloc(2 * GIB), pool.malloc(8 * MIB)][1])
        pool.free_all_blocks()
    assert sum(gpu.virtual_memory(0).reserved.values()) < 20 * gpu.capacity


def test_a_driver_with_smaller_pages_gets_the_usual_ones(gpu, monkeypatch):
    monkeypatch.setattr(type(gpu.virtual_memory(0)), "granularity", 64 * KIB)
    pool = gpu.pool(backing="vmm", limit=100 * MIB + 512)
    _kept = [pool.malloc(size) for size in (3 * MIB + 512, 512, 90 * MIB)]
    assert {page.size % (2 * MIB) for page in gpu.virtual_memory(0).handles.values()} == {0}


def test_capturing_ahead_of_the_gpu_does_not_grow_the_arena(gpu, use):
    pool = gpu.pool(backing="vmm")
    with gpu.stream() as stream:
        for _ in range(20):
            gpu.enqueue(stream.timeline)
            stream.begin_capture()
            result = use(pool, UNIT)
            stream.end_capture().launch(stream)
            stream.finish()
            del result
    assert (pool.stats().reserved_bytes <= 3 * UNIT, gpu.calls["barrier"]) == (True, 0)
