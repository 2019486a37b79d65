"""Which calls are staged, and when our functions stand in CuPy's place."""

import pickle

import numpy as np
import pytest

import cupy_pools
from cupy_pools._transfers import hooks

cupy = pytest.importorskip("cupy")
MIB = 1 << 20
SQUARE = np.arange(MIB, dtype=np.float32).reshape(1024, 1024)


@pytest.mark.parametrize(
    ("source", "options", "order"),
    [
        (SQUARE, {}, "C"),
        (SQUARE.T, {}, "F"),
        (SQUARE.T, {"order": "a"}, "F"),
        (SQUARE, {"order": None, "dtype": "f4", "ndmin": 2}, "C"),
        (SQUARE.reshape(1, -1), {"order": "F"}, "F"),
        (pickle.loads(pickle.dumps(SQUARE)), {}, "C"),
        (SQUARE.view("c8"), {}, "C"),
        (SQUARE > 5000, {}, "C"),
    ],
)
def test_a_staged_array_has_cupys_layout(machine, source, options, order):
    array = cupy.array(source, **options)
    assert array.strides == cupy.ndarray(source.shape, source.dtype, order=order).strides
    result = array.get(order="A")
    assert (result.dtype, result.flags[order]) == (source.dtype, True)
    assert np.array_equal(result, source)


def test_a_strided_array_is_made_contiguous_first(machine, monkeypatch):
    def on_the_host(array):
        return machine.holding(np.ascontiguousarray(machine.view(array)))

    monkeypatch.setattr(cupy, "ascontiguousarray", on_the_host)
    array = machine.holding(SQUARE).T
    assert np.array_equal(array.get(), SQUARE.T)
    array.get(machine.gpu.stream())
    assert machine.left_to_cupy == ["get"]


def test_copy_false_is_cupys_to_judge_from_version_14(machine):
    cupy.array(SQUARE, copy=False)
    assert machine.left_to_cupy == ([] if cupy.__version__.startswith("13.") else ["array"])


def test_cupy_gets_a_subclass(machine):
    class Masked(cupy.ndarray):
        data = shape = None

    array = Masked(SQUARE.shape, SQUARE.dtype)
    array.get()
    array.set(SQUARE)
    assert machine.left_to_cupy == ["get", "set"]


def test_a_mapped_file_is_staged(machine, tmp_path):
    np.save(tmp_path / "square.npy", SQUARE)
    array = cupy.asarray(np.load(tmp_path / "square.npy", mmap_mode="r"))
    assert np.array_equal(array.get(), SQUARE)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (SQUARE[:255], {}),
        (SQUARE[::2], {}),
        (SQUARE, {"order": "F"}),
        (SQUARE, {"order": "Z"}),
        (SQUARE, {"order": 3}),
        (SQUARE, {"dtype": "f8"}),
        (SQUARE, {"dtype": "no type"}),
        (SQUARE, {"subok": True}),
        (SQUARE, {"ndmin": 3}),
        (SQUARE, {"blocking": np.ones(2)}),
        (SQUARE.astype(">f4"), {}),
        (SQUARE.view("M8[s]"), {}),
        (SQUARE.view("f4,f4"), {}),
        (np.ma.array(SQUARE), {}),
        ([SQUARE], {}),
    ],
)
def test_cupy_gets_an_unusual_upload_as_it_was_given(machine, source, options):
    received = cupy.array(source, **options)
    assert machine.left_to_cupy == ["array"]
    assert {id(source), *map(id, options.values())} <= set(map(id, received))


@pytest.mark.parametrize(
    "options",
    [
        {"blocking": False},
        {"order": "K"},
        {"order": None},
        {"stream": 0},
        {"out": []},
        {"out": SQUARE.view("i4")},
        {"out": SQUARE.ravel()},
        {"out": np.broadcast_to(SQUARE, SQUARE.shape)},
        {"out": np.empty((1024, 2048), "f4")[:, ::2]},
    ],
)
def test_cupy_gets_an_unusual_download(machine, options):
    machine.holding(SQUARE).get(**options)
    assert (machine.left_to_cupy, machine.gpu.calls["to_host"]) == (["get"], 0)


@pytest.mark.parametrize("source", [SQUARE.T, SQUARE.view("i4"), SQUARE.ravel(), [SQUARE]])
def test_cupy_gets_an_unusual_set(machine, source):
    machine.holding(SQUARE).set(source)
    assert (machine.left_to_cupy, machine.gpu.calls["to_device"]) == (["set"], 0)


def all_three(machine, host):
    array = machine.holding(SQUARE)
    cupy.asarray(host)
    array.set(host)
    array.get(out=host)
    return machine.left_to_cupy


def test_cupy_gets_pinned_arrays(machine):
    assert all_three(machine, machine.pinned.empty(SQUARE.shape, "f4")) == [
        "array",
        "set",
        "get",
    ]


def test_cupy_gets_managed_arrays(machine):
    def allocate_managed(nbytes):
        pointer = machine.allocate(nbytes)
        machine.gpu.copies.managed.add(pointer.ptr)
        return pointer

    cupy.cuda.set_allocator(allocate_managed)
    assert all_three(machine, SQUARE.copy()) == ["array", "set", "get"]
    allocations = len(machine._memory)
    cupy.asarray(SQUARE)
    assert len(machine._memory) == allocations  # none beside the one that CuPy would make


def test_one_array_in_host_pages_does_not_end_the_staging(machine):
    class Overflowing(cupy_pools.MemoryPool):
        def malloc(self, nbytes):
            pointer = machine.allocate(nbytes)
            if not machine.left_to_cupy:
                machine.gpu.copies.managed.add(pointer.ptr)
            return pointer

    cupy.cuda.set_allocator(Overflowing().malloc)
    cupy.asarray(SQUARE)
    assert np.array_equal(cupy.asarray(SQUARE).get(), SQUARE)
    assert machine.left_to_cupy == ["array"]


def test_cupy_gets_what_is_captured(machine):
    with machine.gpu.stream() as stream:
        stream.begin_capture()
        assert all_three(machine, SQUARE.copy()) == ["array", "set", "get"]
        stream.end_capture()


def test_cupy_copies_on_one_core(machine):
    machine.processors.allowed = lambda: frozenset({1})
    assert all_three(machine, SQUARE.copy()) == ["array", "set", "get"]


def test_on_one_core_a_large_result_still_has_reused_pages(machine):
    machine.processors.allowed = lambda: frozenset({1})
    array = cupy.ndarray(32 * MIB, "u1")
    *_, out, _ = array.get()  # what CuPy's was called with
    address = out.ctypes.data
    del out
    assert machine.pinned._traffic.results.idle_bytes == 32 * MIB
    assert array.get()[3].ctypes.data == address


@pytest.mark.parametrize(
    "options", [{"debug": True}, {"pin_with": "cudaHostAlloc", "flags": 4}]
)
def test_cupy_copies_if_the_pool_does_not_suit(machine, options):
    machine.install(**options)
    assert all_three(machine, SQUARE.copy()) == ["array", "set", "get"]


def test_cupy_copies_if_the_driver_cannot(machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(machine.gpu, "copies", None)
        assert all_three(machine, SQUARE.copy()) == ["array", "set", "get"]


@pytest.mark.filterwarnings("ignore:.*allow_synchronize")
def test_a_download_counts_as_a_synchronisation(machine):
    syncdetect = cupy._core.syncdetect
    with syncdetect.allow_synchronize(False), pytest.raises(syncdetect.DeviceSynchronized):
        machine.holding(SQUARE).get()


def places():
    return cupy._core.array, cupy.ndarray.get, cupy.ndarray.set


def test_uninstall_restores_cupys_own():
    before = places()
    with cupy_pools.install(report=False):
        assert not set(places()) & set(before)
        assert cupy.ndarray.get.__doc__ == before[1].__doc__
        assert pickle.loads(pickle.dumps(cupy.ndarray.get)) is cupy.ndarray.get
    assert places() == before


@pytest.mark.parametrize("options", [{"transfers": False}, {"pinned": False}])
def test_an_option_leaves_cupys_own(options):
    before = places()
    cupy_pools.install(report=False)
    with cupy_pools.install(**options):
        assert places() == before
    assert places() != before


def test_a_librarys_install_does_not_undo_the_choice():
    before = places()
    cupy_pools.install(report=False, transfers=False)
    cupy_pools.install()
    assert places() == before


def test_wrong_values_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="transfers='no' is not True or False"):
        cupy_pools.install(transfers="no")
    monkeypatch.setenv("CUPY_POOLS_TRANSFERS", "never")
    with pytest.raises(ValueError, match="CUPY_POOLS_TRANSFERS='never' is not one of"):
        cupy_pools.install()


@pytest.mark.parametrize(("flags", "is_ours"), [((), True), (("--no-transfers",), False)])
def test_the_flag_of_run(python, flags, is_ours):
    code = "import cupy, cupy_pools; cupy_pools.install(); print(cupy._core.array.__module__)"
    done = python("-m", "cupy_pools", "run", *flags, "-c", code)
    assert done.stdout.startswith("cupy_pools." if is_ours else "cupy."), done.stderr


def test_a_later_wrapper_keeps_its_place_and_gets_cupys_behaviour(machine):
    ours, original = cupy.ndarray.get, hooks._find_originals()["get"]
    cupy.ndarray.get = wrapper = lambda self: ours(self)
    try:
        cupy_pools.uninstall()
        assert cupy.ndarray.get is wrapper
        machine.holding(SQUARE).get()
        assert machine.left_to_cupy == ["get"]
    finally:
        cupy.ndarray.get = original


def test_unknown_internals_get_one_warning_and_no_change(python):
    code = """
        import cupy, cupy_pools
        cupy._core.array = theirs = lambda obj, *, new=True: None
        get = cupy.ndarray.get
        for _ in range(2):
            with cupy_pools.install(report=False):
                assert cupy._core.array is theirs and cupy.ndarray.get is get
        """
    done = python(code=code, PYTHONWARNINGS="always")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("transfers are left to CuPy, whose `array` is not as") == 1
