"""Debug mode's kernel and the code that launches it, with the CPU standing in for a GPU."""

import ctypes
import random
import re
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from compiling import build

from cupy_pools._driver import scanner as module
from cupy_pools._native.driver.scan_batches import PIECE, Cells
from cupy_pools._simulator.streams import Stream

# From CuPy's own signature, so that a version with another fails here.
PARAMETERS = re.findall(r"(\w+)[,)]", cupy.cuda.driver.launchKernel.__doc__)


@pytest.fixture(scope="module", params=["-U__HIP__", "-D__HIP__"], ids=["CUDA", "HIP"])
def library(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "scan.cu").write_text(module.SOURCE)
    flags = "-fPIC", "-O1", f'-DKERNEL="{folder}/scan.cu"', "-x", "c++", "kernel_on_cpu.h"
    return ctypes.CDLL(build("c++", folder / "scan.so", request.param, *flags))


@pytest.fixture
def streams_used():
    return []


@pytest.fixture
def scanner(gpu, library, streams_used, monkeypatch):
    def compile_kernel(source, name):
        assert f"void {name}(" in source
        return SimpleNamespace(kernel=SimpleNamespace(ptr=1))

    def launch(*values):
        given = dict(zip(PARAMETERS, values, strict=True))
        streams_used.append(given["stream"])
        arguments = ctypes.c_void_p(given["kernel_params"])
        library.launch(given["grid_dim_x"], given["block_dim_x"], arguments)

    monkeypatch.setattr("cupy.RawKernel", compile_kernel)
    monkeypatch.setattr("cupy.cuda.driver.launchKernel", launch)
    monkeypatch.setattr("cupy.cuda.Stream", lambda non_blocking: None)
    return module.KernelScanner(gpu, 0)


@pytest.mark.parametrize("null_is_per_thread", [False, True])
def test_a_scan_goes_where_cupys_kernels_do(gpu, scanner, streams_used, null_is_per_thread):
    gpu.null_is_per_thread, memory = null_is_per_thread, np.zeros(1, "u1")
    for stream in gpu.null, (other := Stream(gpu)):
        with stream:
            scanner.run([(memory.ctypes.data, 1, 7, None)], True)
    assert streams_used == [cupy.cuda.runtime.streamPerThread * null_is_per_thread, other.ptr]


def test_fills_and_checks_agree_with_numpy(scanner):
    pick = random.Random(0)
    memory, expected = np.zeros((2, 1 << 21), "u1")
    base, end, ranges = memory.ctypes.data, 0, []
    for index in range(60):
        start = end + pick.randrange(20)
        end = start + pick.randint(1, pick.choice([3, 40, 600, 70_000]))
        ranges.append((start, end, 0x91 + index))
        expected[start:end] = 0x91 + index
    scanner.run([(base + start, end - start, byte, None) for start, end, byte in ranges], True)
    assert np.array_equal(memory, expected)

    def check():
        found = []
        reporter = SimpleNamespace(report=lambda address: found.append(address - base))
        scanner.run([(base + at, end - at, byte, reporter) for at, end, byte in ranges], True)
        scanner.poll()
        return found

    assert check() == []
    firsts = []
    for start, end, _ in ranges[::2]:
        firsts.append(pick.choice([start, end - 1, pick.randrange(start, end)]))
        memory[[firsts[-1], pick.randrange(firsts[-1], end)]] = 1
    assert check() == firsts
    memory[:] = expected
    assert check() == []


@pytest.mark.parametrize("count", [1, 2, 16])
@pytest.mark.parametrize("excess", [-16, -15, -1, 0, 1])
@pytest.mark.parametrize("offset", [0, 1, 15])
def test_ranges_that_end_near_a_piece_get_all_their_blocks(scanner, count, excess, offset):
    memory, expected = np.zeros((2, (2 * count + 1) * PIECE), "u1")
    base, length = memory.ctypes.data, PIECE + excess
    starts = [-base % 16 + offset + 2 * PIECE * index for index in range(count)]
    for start in starts:
        expected[start : start + length] = 7
    scanner.run([(base + start, length, 7, None) for start in starts], True)
    assert np.array_equal(memory, expected)


def reporters_of(found, count):
    return [
        SimpleNamespace(report=lambda address, index=index: found.append((index, address)))
        for index in range(count)
    ]


def test_more_checks_than_cells_each_name_their_own_range(scanner, monkeypatch):
    monkeypatch.setattr(module, "_CELLS", 64)
    scanner, memory, found = module.KernelScanner(scanner._driver, 0), np.zeros(300, "u1"), []
    base, changed = memory.ctypes.data, [0, 62, 63, 200, 299]
    memory[changed] = 1
    scanner.run([(base + at, 1, 0, to) for at, to in enumerate(reporters_of(found, 300))], True)
    scanner.poll()
    assert sorted(found) == [(index, base + index) for index in changed]


def test_a_check_that_has_lost_its_cell_blames_no_other_range():
    memory, found = np.zeros(64, "u8"), []
    cells = Cells(memory.ctypes.data, len(memory))
    cells.submit([(1000, 1, 0, to) for to in reporters_of(found, 3)], lambda *_: None)
    memory[:4] = 0, 999, 1000, 1001  # two are from a stream that is a whole turn behind
    cells.poll()
    assert found == [(1, 1000)]


@pytest.mark.parametrize("queries", [3, None])
def test_a_brief_wait_ends_with_the_stream_or_at_a_deadline(gpu, scanner, monkeypatch, queries):
    ticks = (tick / 10 for tick in range(100))
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    gpu.store(0, 1, 1)
    gpu.on_call = lambda _: gpu.calls["event_done"] == queries and gpu.null.finish()
    scanner.wait_briefly(0)
    assert gpu.calls["event_done"] == (queries or 10)
