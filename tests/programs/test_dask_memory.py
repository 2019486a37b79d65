"""A real Dask worker under a memory limit, which counts a pool's idle memory as used.

Its resident size is taken to be that of the pools, since a test's own is not predictable.
"""

import threading

import clusters
import numpy as np
import pytest
from polling import comes_true

import cupy_pools
from cupy_pools import _worker_pools
from cupy_pools._pools.base import living_pools

MIB = 1 << 20
LIMIT = 100 * MIB


@pytest.fixture
def client(monkeypatch):
    clusters.require("distributed")
    from distributed.system_monitor import SystemMonitor

    others = living_pools()

    def resident(monitor):
        pools = [pool for pool in living_pools() if pool not in others]
        cores = [core for pool in pools for core in pool._used_pools().values()]
        return sum(core.heap.reserved_bytes for core in cores)

    monkeypatch.setattr(SystemMonitor, "get_process_memory", resident)
    monkeypatch.setattr(_worker_pools, "why_no_gpu", lambda: "hidden")
    with clusters.dask_client(1, processes=False, memory_limit=LIMIT) as client:
        yield client


@pytest.fixture
def worker(client):
    return client.cluster.workers[0]


def register(client, **options):
    from cupy_pools.dask import PoolPlugin

    client.register_plugin(plugin := PoolPlugin(**options))
    return plugin.pool


def hold_until_paused(allocate):
    from distributed import get_worker

    _temporary = allocate(90 * MIB)
    assert comes_true(lambda: get_worker().status.name == "paused", 60)


def check_memory(client, worker):
    client.sync(worker.memory_manager.memory_monitor, worker)


def test_a_worker_without_a_gpu_resumes_and_keeps_a_small_cache(client, worker):
    pool = register(client, max_idle=None)
    client.submit(hold_until_paused, lambda size: np.empty(size, "u1")).result(120)
    assert client.submit(lambda: np.empty(50 * MIB, "u1").size).result(60) == 50 * MIB
    check_memory(client, worker)
    assert pool.total_bytes() == 50 * MIB
    client.unregister_worker_plugin("cupy-pools")
    assert worker.monitor.get_process_memory.__name__ == "resident"


def test_idle_memory_makes_no_result_spill(client, worker):
    register(client)
    result = client.submit(np.empty, 20 * MIB, "u1")
    result.exception(60)

    def leave_idle_memory(dask_worker):  # on the event loop, so that no check sees it live
        dask_worker.plugins["cupy-pools"].pool.malloc(70 * MIB)

    client.run(leave_idle_memory)
    check_memory(client, worker)
    assert (list(worker.data.fast), worker.status.name) == ([result.key], "running")


@pytest.fixture
def pinned(client, gpu, monkeypatch):
    import cupy

    monkeypatch.setattr(_worker_pools, "why_no_gpu", lambda: None)
    monkeypatch.setattr(cupy_pools.PinnedMemoryPool, "_driver", gpu)
    register(client)
    yield cupy.get_default_pinned_memory_pool()
    client.unregister_worker_plugin("cupy-pools")


def test_a_worker_with_a_gpu_unpins_beside_its_event_loop(client, worker, gpu, pinned):
    import cupy

    is_waiting, has_finished = threading.Event(), threading.Event()

    def keep_the_device_busy(call):
        if call == "barrier":
            is_waiting.set()
            assert has_finished.wait(120)

    gpu.on_call = keep_the_device_busy
    try:
        client.submit(hold_until_paused, cupy.cuda.alloc_pinned_memory).result(120)
        assert is_waiting.wait(60)
        check_memory(client, worker)
    finally:
        has_finished.set()
    assert client.submit(abs, -1).result(60) == 1
    assert comes_true(lambda: not gpu.registered, 60)


def test_a_running_task_meets_no_wait_while_there_is_room(client, worker, gpu, pinned):
    import cupy
    from distributed import Event

    def leave_idle_memory_and_go_on():
        cupy.cuda.alloc_pinned_memory(65 * MIB)
        Event("dropped").set()
        assert Event("checked").wait(120)

    task = client.submit(leave_idle_memory_and_go_on)
    try:
        assert Event("dropped").wait(60)
        check_memory(client, worker)
        assert comes_true(
            lambda: all(t.name != "cupy-pools trim" for t in threading.enumerate()), 60
        )
        assert (gpu.calls["barrier"], pinned.free_bytes() >= 65 * MIB) == (0, True)
    finally:
        Event("checked").set()
    task.result(60)
    assert comes_true(lambda: not gpu.registered, 60)
