"""The default backing: when it turns to the arena, and when it must not."""

import json
import subprocess

import pytest
from job_shapes import SHAPES, live_peak

import cupy_pools
from cupy_pools._backings.interface import backing_of
from cupy_pools._simulator.state import SimulatedFault
from cupy_pools._traces.replay import replay_events

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def gpu(make_gpu):
    return make_gpu(GIB, granularity=2 * MIB)


def status(pool):
    return backing_of(pool._current()).status()


def tight_step(pool):
    """Its sizes never share a segment, and the card has no room for both sets."""
    for count in (9, 2):
        assert len([pool.malloc(900 * MIB // count) for _ in range(count)]) == count


def is_paged(gpu, pointer):
    return gpu.virtual_memory(0).owns(pointer.ptr)


def test_a_roomy_job_stays_on_segments(make_gpu):
    gpu = make_gpu(4 * GIB, granularity=2 * MIB)
    pool = gpu.pool(backing="auto")
    for _ in range(5):
        tight_step(pool)
    assert (status(pool).in_use, gpu.calls["reserve_addresses"]) == ("segments", 0)


def test_a_tight_loop_switches_and_then_calls_no_driver(gpu):
    pool = gpu.pool(backing="auto")
    for _ in range(3):
        tight_step(pool)
    gpu.calls.clear()
    tight_step(pool)
    assert not gpu.calls
    assert "were being released" in status(pool).switched_because


def test_an_array_that_keeps_growing_switches_although_the_card_is_roomy(make_gpu):
    gpu = make_gpu(16 * GIB, granularity=2 * MIB)
    pool = gpu.pool(backing="auto")
    for size in range(150 * MIB, 2 * GIB, 50 * MIB):
        pool.malloc(size)
    assert status(pool).in_use == "arena"
    assert pool.stats().driver_releases <= 8


def test_live_blocks_stay_where_they_are(gpu, use):
    pool = gpu.pool(backing="auto")
    kept = use(pool, 50 * MIB)
    tight_step(pool), tight_step(pool)
    assert (is_paged(gpu, kept), is_paged(gpu, pool.malloc(200 * MIB))) == (False, True)
    del kept
    pool.free_all_blocks()
    assert gpu.allocated == [0]


def test_blocks_that_rounding_would_waste_are_packed(gpu):
    pool = gpu.pool(backing="auto")
    frames = [pool.malloc(9 * MIB // 4) for _ in range(430)]
    assert (pool.used_bytes() > 0.94 * GIB, is_paged(gpu, frames[-1])) == (True, True)
    assert "rounding" in status(pool).switched_because


def test_a_request_that_no_backing_could_serve_changes_nothing(gpu):
    pool = gpu.pool(backing="auto")
    with pytest.raises(MemoryError):
        pool.malloc(2 * GIB)
    assert status(pool).in_use == "segments"


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_fits_in_three_per_cent_more_than_its_peak(shape):
    for seed in range(4):
        events = SHAPES[shape](seed, 16 * GIB)
        assert replay_events(events, int(1.03 * live_peak(events))).failure is None, seed


@pytest.mark.parametrize("why", ["sign", "later sign", "allocator", "no pages", "malloc"])
def test_it_stays_on_segments(gpu, capsys, why):
    gpu.has_virtual_memory = why != "no pages"
    gpu.sharing_sign = "MPI" if why == "sign" else None
    allocator = gpu.malloc if why == "allocator" else None
    pool = gpu.pool(allocator, backing="malloc" if why == "malloc" else "auto")
    pool.malloc(MIB)
    if why == "later sign":
        gpu.sharing_sign = "MPI"
    for _ in range(3):
        tight_step(pool)
    assert (gpu.calls["create"], status(pool).in_use) == (0, "segments")
    assert (status(pool).barred_because is None) == (why == "malloc")
    assert capsys.readouterr().err == ""


def test_a_machine_that_only_claims_virtual_memory_gets_segments(gpu):
    def refuse(name):
        if name == "create":
            raise SimulatedFault("not supported")

    pool, gpu.on_call = gpu.pool(backing="auto"), refuse
    for _ in range(3):
        tight_step(pool)
    assert (gpu.calls["create"], gpu.virtual_memory(0).reserved) == (1, {})
    assert "does not work here" in status(pool).barred_because


SWITCHING = """
import sys, cupy_pools
from simulated import SimulatedGpu

def make_pool():
    pool = cupy_pools.MemoryPool(backing="auto")
    pool._driver = SimulatedGpu(1 << 30, granularity=2 << 20)
    return pool

def is_paged(pool):
    return pool._driver.virtual_memory(0).owns(pool.malloc(100 << 20).ptr)

def switches(pool):
    for count in (9, 2, 9, 2):
        [pool.malloc((900 << 20) // count) for _ in range(count)]
    return is_paged(pool)
"""
SIGNS = {
    "multiprocessing": "import multiprocessing as m; p = m.Process(); p.start(); p.join()",
    "CUDA IPC": (
        "import types; from cupy_pools._backings.sharing_signs import watch_ipc;"
        "m = types.SimpleNamespace(ipcGetMemHandle=str); watch_ipc(m); m.ipcGetMemHandle(1)"
    ),
    "Dask": (
        "import types; w = sys.modules['distributed.worker'] = types.ModuleType('worker');"
        "w.Worker = types.SimpleNamespace(_instances={1})"
    ),
}


@pytest.mark.parametrize("sign", SIGNS)
def test_a_sign_of_sharing_sends_it_back_with_one_warning(python, sign):
    done = python(
        code=f"{SWITCHING}\npool = make_pool(); print(switches(pool))\n{SIGNS[sign]}\n"
        "print(is_paged(pool), switches(pool), switches(make_pool()))"
    )
    assert done.stdout == "True\nFalse False False\n", done.stderr
    assert (done.stderr.count("cudaMalloc again"), sign in done.stderr) == (1, True)


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"])
def test_it_never_switches_under_a_launcher(python, variable):
    sizes = {"OMPI_COMM_WORLD_SIZE": "2", "PMI_SIZE": "2", "SLURM_STEP_NUM_TASKS": "2"}
    done = python(code=SWITCHING + "print(switches(make_pool()))", **sizes, **{variable: "0"})
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_it_never_switches_in_a_child_of_multiprocessing(python, tmp_path):
    (tmp_path / "job.py").write_text(
        f"{SWITCHING}\nimport multiprocessing\ndef work(): print(switches(make_pool()))\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=work)"
        ".start()"
    )
    assert python("job.py").stdout == "False\n"


@pytest.mark.parametrize(
    ("names", "may_switch"),
    [
        (["libmpi.so.40"], False),
        (["libmpi_cray.so.12"], False),
        (["libucp-1a2b.so.0"], False),
        (["libfabric.so.1"], False),
        (["libgasnet-ibv-par.so"], False),
        (["libnvshmem_host.so.3"], False),
        (["libnccl.so.2"], True),
        (["libtorch_cuda.so", "libnvshmem_host.so.3"], True),
        (["libtorch_cuda.so", "nvshmem_bootstrap_uid.so.3"], False),
        (["libmpir.so"], True),
    ],
)
@pytest.mark.linux("compiles shared objects")
def test_a_loaded_library_is_a_sign(python, tmp_path, names, may_switch):
    for name in names:
        command = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / name]
        subprocess.run(command, input=b"int unused;", check=True)
    load = "import ctypes; pool = make_pool(); [ctypes.CDLL(f'./{n}') for n in sys.argv[1:]]\n"
    done = python(*names, code=f"{SWITCHING}{load}print(switches(pool))")
    assert (done.stdout, done.stderr) == (f"{may_switch}\n", "")


def test_the_report_says_when_and_why(python, tmp_path):
    code = f"{SWITCHING}pool = make_pool(); switches(pool)\n"
    code += "cupy_pools.report('report.txt'), cupy_pools.report('report.json')"
    assert python(code=code).stderr == ""
    text = (tmp_path / "report.txt").read_text()
    assert "turned to the arena at allocation 11: segments were being released" in text
    (entry,) = json.loads((tmp_path / "report.json").read_text())["pools"]
    assert (entry["backing"]["in_use"], entry["backing"]["switched_at"]) == ("arena", 11)
    assert f"{entry['page_creations']} created" in text


def test_a_replay_says_so_too(gpu, python, tmp_path):
    pool = gpu.pool(backing="auto")
    with cupy_pools.trace(tmp_path / "job.jsonl", pool=pool):
        tight_step(pool), tight_step(pool)
    replay = ("-m", "cupy_pools", "replay", "job.jsonl", "--capacity", "1GiB")
    assert "turned to the arena" in python(*replay).stdout
    (device,) = json.loads(python(*replay, "--json").stdout)["devices"]
    assert device["backing"]["switched_at"] == status(pool).switched_at
    assert device["page_creations"] == pool.stats().page_creations > 0
