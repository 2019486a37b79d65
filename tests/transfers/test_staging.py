"""Staged transfers on the simulator, whose streams are busy until somebody waits."""

import ctypes
import gc
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_pools
from cupy_pools._simulator.state import GLOBAL_MODE
from cupy_pools._transfers import staging
from cupy_pools._transfers.threads import Threads

MIB = 1 << 20


def noise(nbytes=3 * MIB + 5, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def keep_up(machine):
    """Let the device finish its work before each query."""
    machine.gpu.on_call = lambda name: name == "event_done" and machine.finish()


def test_every_size_offset_and_ring_keeps_every_byte(machine, monkeypatch):
    values = noise(9 * MIB)

    @settings(max_examples=40)
    @given(
        nbytes=st.integers(MIB, 8 * MIB) | st.sampled_from([MIB, 2 * MIB, 2 * MIB + 1]),
        offset=st.integers(0, 130),
        ring=st.integers(1, 7),
        is_busy=st.booleans(),
        stays_cached=st.booleans(),
    )
    def check(nbytes, offset, ring, is_busy, stays_cached):
        monkeypatch.setattr(Threads, "should_cache", lambda *arguments: stays_cached)
        monkeypatch.setattr(staging, "RING_BYTES", ring * MIB)
        machine.gpu.on_call = lambda name: None
        if not is_busy:
            keep_up(machine)
        source = values[offset : offset + nbytes]
        array = machine.cupy.asarray(source)
        padded = np.full(nbytes + 200, 7, np.uint8)
        out = padded[offset : offset + nbytes]
        assert array.get(out=out) is out
        assert np.array_equal(out, source)
        assert {*padded[:offset], *padded[offset + nbytes :]} == {7}
        assert ctypes.string_at(array.data.ptr + nbytes, 1) == b"\xee"
        array.set(values[-nbytes:])
        assert np.array_equal(array.get(), values[-nbytes:])

    check()
    assert machine.left_to_cupy == []


@pytest.mark.parametrize("name", ["array", "asarray", "asanyarray"])
def test_an_upload_does_not_wait_and_its_source_may_be_overwritten(machine, name):
    source = noise(9 * MIB)
    array = getattr(machine.cupy, name)(source)
    source[:] = 0
    assert (machine.gpu.completed, machine.gpu.calls["await_event"]) == ({}, 0)
    other = machine.cupy.asarray(noise(seed=1))  # must not take the first one's staging
    machine.finish()
    assert np.array_equal(machine.view(array), noise(9 * MIB))
    assert np.array_equal(machine.view(other), noise(seed=1))


def test_on_an_idle_stream_one_ring_serves_any_size(machine):
    keep_up(machine)
    machine.cupy.asarray(noise(20 * MIB))
    assert machine.pinned.stats().peak_live_bytes == MIB


def test_blocking_and_set_end_with_the_data_on_the_device(machine):
    array = machine.cupy.asarray(noise(), blocking=True)
    assert np.array_equal(machine.view(array), noise())
    array.set(noise(seed=1))
    assert np.array_equal(machine.view(array), noise(seed=1))


def test_a_transfer_follows_its_streams_work_and_waits_for_no_other(machine):
    cupy, first, second = machine.cupy, machine.gpu.stream(), machine.gpu.stream()
    with first:
        late = cupy.asarray(noise(seed=1))
    with second:
        array = cupy.asarray(noise())
    assert np.array_equal(cupy.asnumpy(array, second), noise())
    assert set(machine.view(late)) == {0xEE}


@pytest.mark.parametrize("limit", ["2MiB", "5MiB"])
def test_a_pinned_limit_below_the_array(machine, limit):
    machine.install(limit=limit)
    array = machine.cupy.asarray(noise(12 * MIB))
    machine.finish()
    machine.pinned.free_all_blocks()
    assert np.array_equal(array.get(), noise(12 * MIB))
    assert machine.pinned.stats().peak_reserved_bytes <= machine.pinned.get_limit()


def test_without_pinned_memory_cupy_copies(machine):
    machine.install(limit="1MiB")
    machine.cupy.asarray(noise())
    machine.holding(noise()).get()
    assert machine.left_to_cupy == ["array", "get"]


@pytest.mark.parametrize("options", [{"limit": "8MiB"}, {"limit": "8MiB", "reserve": "8MiB"}])
def test_staging_is_worth_no_wait_eviction_or_callback(machine, options):
    machine.install(**options)
    machine.pinned.on_out_of_memory(lambda: pytest.fail("the callback ran"))
    kept = [machine.pinned.malloc(MIB // 2) for _ in range(16)][::2]
    before = machine.gpu.calls.copy()
    machine.holding(noise()).get()
    assert not (machine.gpu.calls - before).keys() & {"barrier", "host_unregister"}
    assert machine.left_to_cupy == ["get"]
    assert machine.pinned.used_bytes() == len(kept) * MIB // 2


def test_a_strict_pool_that_cannot_place_staging(machine):
    machine.install(strict=True, huge_pages="1GiB")
    machine.holding(noise()).get()
    assert machine.left_to_cupy == ["get"]


def test_a_download_does_not_enter_cupys_list_of_uploads(machine):
    """That list runs finalizers under its lock, and one of those may download."""
    machine.cupy.asarray(noise(MIB))
    machine.finish()
    machine.holding(noise()).get()
    assert machine.pinned.used_bytes() == MIB


def test_an_upload_does_not_wait_for_work_that_is_queued_in_its_course(machine):
    machine.gpu.on_call = lambda name: machine.gpu.calls["to_device"] < 3 and machine.finish()
    array = machine.cupy.asarray(noise(9 * MIB))
    assert machine.gpu.calls["await_event"] == 0
    assert machine.view(array)[-1] == 0xEE
    assert np.array_equal(array.get(), noise(9 * MIB))


def test_an_array_on_another_gpu(machine, make_gpu):
    machine.gpu = gpu = make_gpu(devices=2)
    machine.install()
    machine.device, devices = 1, set()
    array = machine.holding(noise())
    gpu.on_call = lambda name: name.startswith("to_") and devices.add(gpu.current_device())
    array.set(noise(seed=1))
    assert np.array_equal(array.get(), noise(seed=1))
    assert (devices, gpu.current_device()) == ({1}, 0)
    array.get(gpu.stream())  # which is GPU 0's, and would refuse the events
    assert machine.left_to_cupy == ["get"]


def test_staging_never_takes_a_buffer_that_the_program_has_just_dropped(machine):
    """CuPy would not have asked for it, and the program's copy may still be reading it."""
    buffer = machine.pinned.empty(MIB, np.uint8)
    buffer[:] = 7
    target, stream = machine.holding(noise(MIB)), machine.gpu.stream()
    machine.gpu.copies._to_device(target.data.ptr, buffer.ctypes.data, MIB, stream.ptr)
    del buffer
    machine.holding(noise()).get()
    stream.synchronize()
    assert set(machine.view(target)) == {7}


@pytest.mark.parametrize("after", [0, 1, 3])
@pytest.mark.parametrize(
    "call", ["copy", "create_event", "record_event", "event_done", "await_event"]
)
@pytest.mark.parametrize("is_upload", [True, False])
def test_a_failing_driver_call_raises_and_the_next_transfer_works(
    machine, monkeypatch, is_upload, call, after
):
    monkeypatch.setattr(staging, "RING_BYTES", 8 * MIB)
    array, values = machine.holding(noise(24 * MIB)), noise(24 * MIB, 1)
    machine.gpu.fail({"copy": "to_device" if is_upload else "to_host"}.get(call, call), after)
    with pytest.raises(machine.cupy.cuda.runtime.CUDARuntimeError):
        array.set(values) if is_upload else array.get()
    array.set(values)
    assert np.array_equal(array.get(), values)


def test_ctrl_c_in_an_upload_leaves_later_transfers_whole(machine, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(machine.pinned._traffic.up, "add", interrupt)
        with pytest.raises(KeyboardInterrupt):
            machine.cupy.asarray(noise())
    gc.collect()
    assert machine.pinned.used_bytes() == MIB  # the stream has yet to read it
    assert np.array_equal(machine.cupy.asarray(noise(seed=1)).get(), noise(seed=1))


def test_callers_in_several_threads(machine, monkeypatch):
    lock = threading.RLock()

    def one_at_a_time(owner, name):
        function = getattr(owner, name)

        def call(*arguments, **keywords):
            with lock:
                return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    one_at_a_time(machine.gpu.contents, "queue")  # the simulator's bytes are for one thread
    one_at_a_time(machine.gpu, "observe")
    streams = [machine.gpu.stream() for _ in range(4)]

    def round_trips(seed):
        values = noise(seed=seed)
        with streams[seed]:
            return all(
                np.array_equal(machine.cupy.asarray(values).get(), values) for _ in range(5)
            )

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(round_trips, range(4)))
    assert machine.left_to_cupy == []


def test_a_capture_on_another_stream_survives(machine):
    capturing, other = machine.gpu.stream(), machine.gpu.stream()
    with other:
        array = machine.cupy.asarray(noise())
        capturing.begin_capture(GLOBAL_MODE)
        machine.cupy.asarray(noise())
        capturing.end_capture()
        assert np.array_equal(array.get(), noise())
    assert machine.left_to_cupy == machine.gpu.violations == []


def test_the_report_has_the_bytes_and_rates(machine, tmp_path, capsys):
    start = time.perf_counter()
    machine.cupy.asarray(noise(5 * MIB)).get()
    seconds = time.perf_counter() - start
    cupy_pools.report(tmp_path / "report.json")
    found = json.loads((tmp_path / "report.json").read_text())["transfers"]
    for flow in found["uploads"], found["downloads"]:
        assert (flow["transfers"], flow["bytes"]) == (1, 5 * MIB)
        assert 0 < flow["seconds"] < seconds
    assert found["idle_result_bytes"] == 5 * MIB
    cupy_pools.report()
    text = capsys.readouterr().err
    assert "to the GPU    5.0 MiB in 1 array, at " in text
    assert "from the GPU  5.0 MiB in 1 array, at " in text
    assert "idle          5.0 MiB kept for results" in text
