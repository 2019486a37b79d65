"""Debug mode on the simulated device, whose checker sees every fill and check."""

import ctypes
import gc

import pytest
from debugging import SIZES, findings_in, found_by, stop_checking_at_exit

import cupy_pools
from cupy_pools._pools.base import living_pools
from cupy_pools._sharing.ipc_memory import hold
from cupy_pools._simulator.contents import SimulatedScanner

pytestmark = pytest.mark.segments
MIB = 1 << 20


@pytest.fixture
def pool(gpu):
    return gpu.pool(debug=True)


def byte_at(gpu, address):
    gpu.finish_device(0)
    gpu.contents.catch_up()
    return gpu.contents.byte_at(address)


@pytest.mark.parametrize("size", SIZES)
def test_each_kind_is_found_between_live_neighbours(gpu, pool, size):
    blocks = [pool.malloc(size) for _ in range(5)]
    assert blocks[0].mem.size == size + -size % 512
    assert byte_at(gpu, blocks[0].ptr) == byte_at(gpu, blocks[0].ptr + size - 1) == 0xFF
    for block in blocks:
        gpu.store(block.ptr, size, 7)
    pool.check()
    gpu.store(blocks[1].ptr + size, 1, 1)
    assert found_by(pool.check) == [("overrun", size, size)]
    gpu.store(blocks[2].ptr - 1, 1, 1)
    assert found_by(pool.check) == [("underrun", -1, size)]
    address = blocks.pop(3).ptr
    blocks.append(pool.malloc(size))
    gpu.store(address + 5, 1, 1)
    assert found_by(pool.check) == [("write after drop", 5, size)]


def test_allocations_find_it_in_stream_order_and_never_wait_for_the_program(gpu, pool):
    with gpu.stream() as stream:
        block = pool.malloc(1000)
        gpu.store(block.ptr + 1000, 4, 1)
        pool.malloc(1)  # the stream has not got that far
        stream.finish()
        assert found_by(lambda: pool.malloc(1)) == [("overrun", 1000, 1000)]
    assert gpu.calls["barrier"] == 0


def survives_on_another_stream(gpu, block):
    with gpu.stream() as other:
        gpu.touch(gpu.array(block.ptr, 1000))
        gpu.store(block.ptr, 1000, 7)
        other.finish()
    gpu.contents.catch_up()
    return byte_at(gpu, block.ptr) == 7


def test_a_block_from_an_idle_stream_can_go_to_another_without_a_wait(gpu, pool):
    address = pool.malloc(300 * MIB).ptr
    block = pool.malloc(300 * MIB)
    assert block.ptr == address
    assert survives_on_another_stream(gpu, block)


@pytest.mark.parametrize("size", SIZES)
def test_so_can_new_memory_from_a_busy_stream(gpu, pool, size):
    busy = pool.malloc(size)
    gpu.store(busy.ptr, size, 1)
    block = pool.malloc(size)
    assert not gpu.stream_is_idle(0)
    assert survives_on_another_stream(gpu, block)


@pytest.mark.parametrize("size", [MIB, 300 * MIB])
def test_an_idle_blocking_stream_keeps_its_order_behind_the_legacy_one(gpu, pool, size):
    with gpu.stream() as stream:
        stream.timeline.follows_legacy = True
        block = pool.malloc(size)
        address = block.ptr
        with gpu.null:
            gpu.touch(gpu.array(address, size))
            gpu.store(address, size, 7)
        del block
        _successor = pool.malloc(size)
    assert not gpu.stream_is_idle(0)
    assert byte_at(gpu, address) != 7
    pool.check()


def test_a_free_launches_nothing_and_queued_work_is_no_late_write(gpu, pool):
    blocks = [pool.malloc(size) for size in SIZES]
    for index, size in enumerate(SIZES):
        gpu.store(blocks[index].ptr, size, 7)
    before = gpu.calls.copy()
    blocks.clear()
    assert gpu.calls == before
    pool.malloc(1)
    pool.check()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_poison_waits_for_another_stream_that_uses_the_block(gpu, pool, is_recorded):
    block, other = pool.malloc(MIB), gpu.stream()
    address = block.ptr
    other.wait_for(gpu.null)
    with other:
        gpu.touch(gpu.array(address, MIB))
        gpu.store(address, MIB, 7)
        if is_recorded:
            cupy_pools.record_stream(block, other)
        else:
            del block
    block = pool.malloc(MIB)
    assert byte_at(gpu, address) == 7
    pool.free_bytes()
    block = pool.malloc(MIB)
    assert byte_at(gpu, address) not in (7, 0xFF)
    pool.check()


def test_the_quarantine_is_bounded_for_each_stream_and_in_streams(gpu, pool):
    for _ in range(10):
        pool.malloc(64 * MIB)
    assert pool.stats().driver_allocations == 5  # three held, one leaving and the new one
    streams = [gpu.stream() for _ in range(40)]
    for stream in streams:
        with stream:
            pool.malloc(MIB)
    assert pool._current().heap.quarantined_bytes == 16 * (MIB + 1024)


def test_a_block_too_large_for_the_quarantine_is_checked_and_reused(gpu, pool):
    block = pool.malloc(1 << 30)
    address = block.ptr
    gpu.store(address + (1 << 30), 1, 1)
    del block
    assert pool.malloc(1 << 30).ptr == address
    assert found_by(pool.check) == [("overrun", 1 << 30, 1 << 30)]


def test_the_quarantine_of_every_stream_gives_way_on_a_full_card(make_gpu):
    gpu = make_gpu(100 * MIB)
    pool, streams = gpu.pool(debug=True), [gpu.stream() for _ in range(3)]
    for stream in streams:
        with stream:
            block = pool.malloc(30 * MIB)
    del block  # with another stream current, so it is parked
    assert pool.malloc(99 * MIB).mem.size == 99 * MIB
    pool.free_all_blocks()
    assert gpu.allocated == [0]


@pytest.mark.parametrize("size", [MIB, 2 * MIB, 4 * MIB])
def test_guards_do_not_cost_each_block_a_page(make_gpu, monkeypatch, size):
    monkeypatch.setattr(SimulatedScanner, "run", lambda *arguments: None)  # it is quadratic
    gpu = make_gpu(1024 * MIB, granularity=2 * MIB)
    pool = gpu.pool(debug=True)
    blocks = [pool.malloc(size) for _ in range(820 * MIB // size)]
    assert pool.used_bytes() == size * len(blocks) > 0.8 * gpu.capacity


def test_counters_are_as_without_it(gpu):
    def observe(debug):
        pool = gpu.pool(debug=debug)
        blocks = [pool.malloc(size) for size in [0, 1, 512, *SIZES]]
        pool.deallocate(pool.allocate(999))
        free = pool.free_bytes()
        del blocks[-1]
        assert pool.free_bytes() >= free + SIZES[-1]
        stats = pool.stats()
        counts = stats.live_bytes, stats.peak_live_bytes, stats.live_blocks, stats.allocations
        return counts, pool.used_bytes(), [block.mem.size for block in blocks]

    assert observe(True) == observe(False)


@pytest.mark.parametrize("protect_graphs", [True, "share", False])
def test_nothing_is_launched_into_or_beside_a_capture(gpu, use, protect_graphs):
    pool = gpu.pool(debug=True, protect_graphs=protect_graphs)
    with gpu.stream() as stream:
        older = pool.malloc(1000)
        pool.malloc(1000)
        stream.begin_capture(0)
        gpu.touch(gpu.array(older.ptr, 1000))
        kept = [use(pool, MIB)]
        with gpu.null:
            kept.append(pool.malloc(1000))
        pool.check()
        graph = stream.end_capture()
        graph.launch(stream)
        gpu.store(older.ptr + 1000, 1, 1)
    assert found_by(pool.check) == [("overrun", 1000, 1000)]
    del graph


def test_a_block_is_not_poisoned_while_a_graph_uses_it(gpu, pool):
    with gpu.stream() as stream:
        block = pool.malloc(1000)
        address = block.ptr
        stream.begin_capture()
        gpu.touch(gpu.array(address, 1000))
        del block
        graph = stream.end_capture()
        pool.check()
        graph.launch(stream)
        assert byte_at(gpu, address) == 0xFF
        del graph
        pool.stats()
        pool.malloc(1)
        pool.check()
        pool.check()
        assert byte_at(gpu, address) != 0xFF


def test_a_dead_external_stream_is_not_given_to_the_driver(gpu, pool):
    owner = gpu.stream()
    with gpu.wrap_stream(owner.ptr):
        block = pool.malloc(1000)
        gpu.store(block.ptr - 3, 1, 1)
        del owner, block
        assert found_by(pool.check) == [("underrun", -3, 1000)]
        pool.free_all_blocks()
    assert gpu.allocated == [0]


def test_each_device_is_checked(make_gpu):
    gpu = make_gpu(devices=2)
    pool = gpu.pool(debug=True)
    with gpu.device(1):
        block = pool.malloc(10)
        gpu.store(block.ptr + 10, 1, 1)
    with pytest.raises(RuntimeError, match=r"overrun.* on GPU 1"):
        pool.check()


def test_check_does_not_poison_what_another_device_still_reads(make_gpu):
    gpu = make_gpu(devices=2)
    pool = gpu.pool(debug=True)
    block = pool.malloc(MIB)
    source = gpu.array(block.ptr, MIB)
    with gpu.device(1):
        gpu.touch(source)
        del block
    pool.check()
    assert gpu.violations == []
    assert byte_at(gpu, source.start) != 0xFF


def test_one_check_poisons_a_block_that_waits_for_a_stream(gpu, pool):
    block = pool.malloc(1000)
    address = block.ptr
    with gpu.stream():
        del block
    pool.check()
    gpu.store(address, 1, 1)
    assert found_by(pool.check) == [("write after drop", 0, 1000)]


def test_an_exported_block_is_not_poisoned_until_its_last_owner_goes(gpu, pool):
    block = pool.malloc(1000)
    address, held = block.ptr, hold(gpu, block.mem)
    block.mem.free()
    pool.check()
    assert byte_at(gpu, address) == 0xFF
    del held
    pool.check()
    gpu.store(address, 1, 1)
    assert found_by(pool.check) == [("write after drop", 0, 1000)]


@pytest.mark.parametrize("after", range(4))
def test_a_failed_launch_loses_nothing_and_finds_nothing(gpu, pool, after):
    pool.malloc(1000)
    gpu.fail("scan", after, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        [pool.malloc(1000).ptr for _ in range(3)]
    pool.malloc(1000)
    pool.check()
    pool.free_all_blocks()
    assert gpu.allocated == [0]


def test_the_pool_may_be_entered_in_the_middle_of_a_launch(gpu, pool):
    blocks = [pool.malloc(100 * MIB) for _ in range(6)]

    def reenter(name):
        if name == "scan" and blocks:
            blocks.pop()
            pool.malloc(100 * MIB)
            pool.trim()

    gpu.on_call = reenter
    while blocks:
        pool.malloc(100 * MIB)
    pool.check()


def test_pinned_blocks_are_poisoned_only_when_cupys_pool_would_reuse_them(gpu):
    pool = gpu.pinned_pool(debug=True)
    block = pool.malloc(1000)
    address = block.ptr
    del block
    pool.malloc(5000)
    assert ctypes.string_at(address, 1000) == b"\xff" * 1000  # a copy may still read it
    block = pool.malloc(1000)
    ctypes.memset(address + 1, 1, 1)
    ctypes.memset(block.ptr + 1000, 1, 1)
    assert found_by(pool.check) == [("write after drop", 1, 1000), ("overrun", 1000, 1000)]


@pytest.mark.parametrize("size", [1000, 257 * MIB])
def test_a_pinned_block_is_not_overwritten_under_its_streams_copy(gpu, size):
    """On CuPy's pool the stream's next copy may have it, as the host writes nothing."""
    pool = gpu.pinned_pool(debug=True)
    with gpu.stream() as stream:
        source = pool.malloc(size)
        address = source.ptr
        ctypes.memset(address, 7, 1000)
        gpu.touch(gpu.array(address, size))
        del source
        _target = pool.malloc(size)
        assert ctypes.string_at(address, 1000) == b"\7" * 1000
        stream.finish()
        pool.malloc(size)
        assert b"\7" not in ctypes.string_at(address, 1000)


@pytest.mark.parametrize(("device", "waiting"), [(0, 1024), (1, 0)])
def test_a_pinned_drop_calls_no_driver_and_waits_only_for_a_gpu_in_use(
    make_gpu, device, waiting
):
    gpu = make_gpu(devices=2)
    pool = gpu.pinned_pool(debug=True)
    block = pool.malloc(1000)
    before, gpu.thread.device = gpu.calls.copy(), device
    del block
    gpu.thread.device = 0
    assert (gpu.calls, pool._current().parked.waiting_bytes) == (before, waiting)


def test_the_variable_applies_to_both_installed_pools(monkeypatch):
    monkeypatch.setenv("CUPY_POOLS_DEBUG", "1")
    installed = cupy_pools.install(report=False)
    assert "debug=True" in repr(installed.device)
    assert "debug=True" in repr(installed.pinned)


@pytest.mark.parametrize(("name", "value"), [("backing", "vmm"), ("overflow", "1GiB")])
def test_the_arena_is_refused(name, value):
    with pytest.raises(ValueError, match=f"debug mode stays on segments, and {name}='{value}'"):
        cupy_pools.MemoryPool(debug=True, **{name: value})


def test_a_dropped_pool_leaves_its_findings_for_the_exit(gpu):
    pool = gpu.pool(debug=True)
    block = pool.malloc(1000)
    gpu.store(block.ptr + 1000, 1, 1)
    del pool
    gc.collect()
    del block
    assert findings_in("".join(stop_checking_at_exit())) == [("overrun", 1000, 1000)]


def test_a_dropped_pool_gives_everything_back(gpu):
    pool = gpu.pool(debug=True)
    pool.malloc(MIB)
    count = len(living_pools())
    del pool
    gc.collect()
    assert (len(living_pools()), gpu.allocated) == (count - 1, [0])


def test_a_cache_hit_makes_one_launch(gpu, pool):
    for _ in range(20):
        pool.malloc(60 * MIB)
    before = gpu.calls["scan"]
    for _ in range(10):
        pool.malloc(60 * MIB)
    assert gpu.calls["scan"] - before == 10


def test_a_loop_settles_in_less_room_than_all_its_sizes_need(make_gpu):
    pool = make_gpu(1500 * MIB).pool(debug=True)

    def calls_of_a_pass():
        before = pool.stats().driver_allocations
        for step in range(20):
            pool.malloc(int(70 * 1.1**step) * MIB + 300 * MIB * (step % 2))
        return pool.stats().driver_allocations - before

    assert [calls_of_a_pass() for _ in range(8)][-3:] == [0, 0, 0]
