"""Debug mode's kernel and the code that launches it, with the CPU standing in for a GPU."""

import ctypes
import random
from types import SimpleNamespace

import numpy as np
import pytest
from compiling import build

from cupy_pools._driver import scanner as module
from cupy_pools._native.driver.scan_batches import PIECE, RANGES, Cells


@pytest.fixture(scope="module", params=["-U__HIP__", "-D__HIP__"], ids=["CUDA", "HIP"])
def library(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "scan.cu").write_text(module.SOURCE)
    flags = "-fPIC", "-O1", f'-DKERNEL="{folder}/scan.cu"', "-x", "c++", "kernel_on_cpu.h"
    return ctypes.CDLL(build("c++", folder / "scan.so", request.param, *flags))


@pytest.fixture
def scanner(gpu, library, monkeypatch):
    class Kernel:
        def __init__(self, source, name):
            assert f"void {name}(" in source
            self.kernel = self

        def __call__(self, grid, block, arguments, stream):
            (batch,) = arguments
            assert batch.size == 1  # or CuPy would not pass it by value
            library.launch(*grid, *block, batch.tobytes(), ctypes.c_long(batch.nbytes))

    monkeypatch.setattr("cupy.RawKernel", Kernel)
    monkeypatch.setattr("cupy.cuda.Stream", lambda non_blocking: None)
    return module.KernelScanner(gpu, 0)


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
    cells.pack([(1000, 1, 0, reporter) for reporter in reporters_of(found, 3)])
    memory[:4] = 0, 999, 1000, 1001  # two are from a stream that is a whole turn behind
    cells.poll()
    assert found == [(1, 1000)]


def test_a_batch_refuses_more_ranges_than_the_kernel_takes():
    memory = np.zeros(64, "u8")
    with pytest.raises(ValueError, match=f"at most {RANGES} ranges"):
        Cells(memory.ctypes.data, len(memory)).pack([(1000, 1, 0, None)] * (RANGES + 1))


@pytest.mark.parametrize("queries", [3, None])
def test_a_brief_wait_ends_with_the_stream_or_at_a_deadline(gpu, scanner, monkeypatch, queries):
    ticks = (tick / 10 for tick in range(100))
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    gpu.store(0, 1, 1)
    gpu.on_call = lambda _: gpu.calls["event_done"] == queries and gpu.null.finish()
    scanner.wait_briefly(0)
    assert gpu.calls["event_done"] == (queries or 10)
