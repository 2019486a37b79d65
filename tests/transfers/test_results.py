"""The result of a download is an ordinary array on reused pages."""

import os
import pickle

import numpy as np
import pytest

import cupy_pools
from cupy_pools._system.memory import topology
from cupy_pools._transfers.results import IDLE_SHARE, Results

MIB = 1 << 20


@pytest.fixture
def results(monkeypatch):
    """They keep 20 MiB at most."""
    monkeypatch.setattr(topology, "total_memory", lambda: 20.5 * MIB / IDLE_SHARE)
    return Results()


def empty(results, mib):
    return results.empty((mib * MIB,), np.dtype("u1"), "C")


def test_it_owns_its_data_and_can_be_resized(results):
    array = empty(results, 4)
    array[:] = 3
    assert (type(array), array.base, array.flags.owndata) == (np.ndarray, None, True)
    for size in (9 * MIB, 10 * MIB, 100):
        array.resize(size, refcheck=False)
        assert array.sum() == 3 * min(size, 4 * MIB)
        assert results.idle_bytes == 4 * MIB


def test_pages_are_reused_only_after_the_last_view(results):
    view = empty(results, 4)[:5]
    address = view.ctypes.data
    other = empty(results, 4)
    assert other.ctypes.data != address
    del view
    assert empty(results, 4).ctypes.data == address


def test_a_small_result_does_not_take_a_large_ones_pages(results):
    empty(results, 16)
    _small = empty(results, 4)
    assert results.idle_bytes == 16 * MIB


def test_idle_pages_are_bounded_as_soon_as_results_die(results):
    arrays = [empty(results, mib) for mib in (8, 8, 8, 30)]
    while arrays:
        arrays.pop()
        assert results.idle_bytes <= 20 * MIB
    assert results.idle_bytes == 16 * MIB


def test_a_result_is_not_padded_to_a_huge_page(results):
    results.empty((1040, 1040), np.dtype("f4"), "C")
    assert 0 <= results.idle_bytes - 1040 * 1040 * 4 < 65536


def test_ranks_share_the_bound(results, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
    empty(results, 4), empty(results, 4), empty(results, 6)
    assert results.idle_bytes == 4 * MIB


def test_the_programs_own_allocator_is_used(results):
    with cupy_pools.numpy_allocator(cupy_pools.HostMemoryPool()) as pool:
        array = empty(results, 4)
    assert pool.used_bytes() == array.nbytes


def test_a_result_takes_another_state(results):
    array = empty(results, 4)
    array.__setstate__(np.arange(5).__reduce__()[2])
    assert pickle.loads(pickle.dumps(array)).tolist() == [0, 1, 2, 3, 4]
    assert results.idle_bytes == 4 * MIB


def test_a_flush_releases_them_and_results_outlive_the_installation(machine):
    array = machine.holding(np.full(2 * MIB, 5, np.uint8))
    kept, _ = array.get(), array.get().sum()
    idle = machine.pinned._traffic.results
    assert idle.idle_bytes == 2 * MIB
    machine.cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert idle.idle_bytes == 0
    cupy_pools.uninstall()
    assert set(kept) == {5}
    del kept
    assert idle.idle_bytes == 0


@pytest.mark.linux("forks")
def test_a_fork_has_its_own_copy(machine):
    array = machine.holding(np.full(2 * MIB, 5, np.uint8))
    result = array.get()
    if (child := os.fork()) == 0:
        status = 1
        try:
            was_whole = result.min() == 5
            result[:] = 9
            del result
            cupy_pools.uninstall()
            status = int(not was_whole)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert set(result) == set(array.get()) == {5}


def test_a_result_that_lives_until_the_end_goes_quietly(python):
    code = """
        import sys, numpy as np
        from cupy_pools._transfers.results import Results
        sys.kept = np.kept = Results().empty((1 << 22,), np.dtype("u1"), "C")
        """
    done = python(code=code)
    assert (done.returncode, done.stderr) == (0, "")
