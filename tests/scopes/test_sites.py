"""Call sites and phases, as reports and out-of-memory errors show them."""

import _thread
import collections
import itertools
import json
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from polling import comes_true

from cupy_pools import HostMemoryPool, scope
from cupy_pools._native.core.check import bookkeeping_bytes
from cupy_pools._reports.report import Section

KIB = 1 << 10
MIB = 1 << 20


def here():
    return sys._getframe(1).f_lineno


def entry_of(pool, device=0):
    return json.loads(json.dumps(Section.of(pool, device, False).as_dict()))


def at_peak(pool, device=0):
    return [tuple(site.values())[:4] for site in entry_of(pool, device)["sites"]]


def text_from(label, pool):
    text = "\n".join(Section.of(pool, 0, False).as_lines())
    return text[text.index(f"  {label}") :].splitlines()


def allocator_at(pool, file, line):
    return eval(
        compile("\n" * (line - 1) + "lambda n: pool.malloc(n)", file, "eval"), {"pool": pool}
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_sites_at_the_peak_agree_with_a_copy_taken_then(gpu, seed):
    generator = random.Random(seed)
    pool = (gpu.pool if seed % 2 else HostMemoryPool)(sites=True)
    allocators = {line: allocator_at(pool, "job.py", line) for line in range(1, 9)}
    live, copy = [], []
    for step in range(1, 1200):
        if generator.random() < 0.48 and live:
            live.pop(generator.randrange(len(live)))
        else:
            line, size = generator.randint(1, 8), 512 * generator.choice([1, 3, 40, 300])
            live.append((line, size, allocators[line](size)))
        if step % 250 == 0:
            pool.reset_peak()
        if step % 250 == 0 or sum(row[1] for row in live) > sum(row[1] for row in copy):
            copy = [row[:2] for row in live]
        if step % 25 == 0:
            sizes = collections.defaultdict(list)
            for line, size in copy:
                sizes[line].append(size)
            rows = [("job.py", line, sum(each), len(each)) for line, each in sizes.items()]
            assert at_peak(pool) == sorted(rows, key=lambda row: (-row[2], row[1]))
            assert pool.stats().peak_live_bytes == sum(row[2] for row in rows)


def test_sites_outlive_their_code():
    pool = HostMemoryPool(sites=True)
    held, deaths = [], []
    for number in range(3000):
        allocate = allocator_at(pool, f"cell{number}", 1)
        held.append(allocate(512))
        deaths.append(weakref.ref(allocate.__code__, lambda _: pool.malloc(0)))
    assert sorted(at_peak(pool)) == sorted((f"cell{n}", 1, 512, 1) for n in range(3000))
    assert sum(death() is None for death in deaths) == 2999


def test_each_device_has_its_own_peak(make_gpu):
    gpu = make_gpu(devices=2)
    pool = gpu.pool(sites=True)
    with scope("both", pool=pool):
        allocator_at(pool, "first", 1)(MIB)
        with gpu.device(1):
            allocator_at(pool, "second", 2)(KIB)
    assert (at_peak(pool, 0), at_peak(pool, 1)) == (
        [("first", 1, MIB, 1)],
        [("second", 2, KIB, 1)],
    )
    assert [len(entry_of(pool, device)["phases"]) for device in (0, 1)] == [1, 0]


def test_a_thread_with_no_python_frame():
    pool, held = HostMemoryPool(sites=True), []
    _thread.start_new_thread(held.extend, (map(pool.allocate, [KIB]),))
    assert comes_true(lambda: held, 60)
    assert text_from("raw pointers", pool) == [
        "  raw pointers  1.0 KiB in 1 block not deallocated",
        "  at the peak   1.0 KiB in 1 block from <native code>",
    ]
    pool.deallocate(held[0])


def test_threads_that_free_for_each_other_keep_the_books_straight(gpu):
    pool, shared = gpu.pool(sites=True), collections.deque(maxlen=20)

    @scope("step", pool=pool)
    def step(number):
        shared.extend(pool.malloc(512 << (number + shift) % 11) for shift in range(5))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(step, range(600)))
    finally:
        sys.setswitchinterval(interval)
    pool.check()
    shared.clear()
    (phase,) = entry_of(pool)["phases"]
    assert (phase["calls"], phase["allocations"]) == (600, 3000)
    assert pool._current().origins.sites.holdings(False) == []


def test_a_pool_that_was_not_asked_shows_and_stores_nothing():
    plain, asked = HostMemoryPool(), HostMemoryPool(sites=True)
    held = [pool.malloc(KIB) for pool in (plain, asked) for _ in range(1000)]
    assert "sites" not in entry_of(plain)
    extra = bookkeeping_bytes(asked._current()) - bookkeeping_bytes(plain._current())
    assert 32 * 1000 <= extra <= 128 * 1000
    del held


def test_the_out_of_memory_error_shows_the_lines(gpu):
    gpu.virtual_memory(0).has_host_pages = False  # or a line on overflow would follow them
    pool = gpu.pool(limit=10 * MIB, sites=True)
    field, field_line = pool.malloc(4 * MIB), here()
    temporary, temporary_line = pool.malloc(5 * MIB), here()
    field_text = f"  4.0 MiB in 1 block from {__file__}:{field_line}"
    both = f"  5.0 MiB in 1 block from {__file__}:{temporary_line}\n{field_text}\n"
    with pytest.raises(MemoryError) as caught:
        pool.malloc(8 * MIB)
    assert f".\nLive now, which is the peak:\n{both}Raise the limit" in str(caught.value)
    del temporary
    with pytest.raises(MemoryError) as caught:
        pool.malloc(8 * MIB)
    assert f".\nLive now:\n{field_text}\nLive at the peak:\n{both}Raise" in str(caught.value)
    del field


def test_phases_are_folded_by_name():
    pool = HostMemoryPool()

    @scope("cycle", pool=pool)
    def cycle(level):
        held = pool.malloc(level * MIB)
        return level > 1 and cycle(level - 1) and held is None

    with scope("solve\n", pool=pool):
        for levels in (3, 1):
            cycle(levels)
    assert entry_of(pool)["phases"] == [
        {"name": "solve\n", "calls": 1, "peak_bytes": 6 * MIB, "allocations": 4},
        {"name": "cycle", "calls": 4, "peak_bytes": 6 * MIB, "allocations": 4},
    ]
    assert text_from("phases", pool) == [
        r"  phases        'solve\n'  peak 6.0 MiB, 4 allocations in 1 call",
        r"                cycle      peak 6.0 MiB, 4 allocations in 4 calls",
    ]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_visits_count_each_allocation_once(order):
    pool = HostMemoryPool()

    def task():
        with scope("task", pool=pool):
            pool.malloc(1)
            yield
            pool.malloc(1)

    tasks = [task() for _ in order]
    for index in [*range(3), *order]:
        next(tasks[index], None)
    assert [(one["calls"], one["allocations"]) for one in entry_of(pool)["phases"]] == [(3, 6)]


def test_endless_names_take_bounded_room():
    pool = HostMemoryPool()
    for step in range(1, 1501):
        with scope(f"step {step}", pool=pool):
            pool.malloc(step * KIB)
    phases = entry_of(pool)["phases"]
    assert len(phases) == 1001
    assert phases[-1] == {
        "name": None,
        "calls": 500,
        "peak_bytes": 1500 * KIB,
        "allocations": 500,
    }
    lines = text_from("phases", pool)
    assert (len(lines), lines[0].split()[:3]) == (21, ["phases", "step", "981"])
    assert lines[-1].strip() == "(others)   peak 1.5 MiB, 1,480 allocations in 1,480 calls"


def test_the_flag_reaches_both_pools_and_the_exit_report(python, tmp_path):
    (tmp_path / "job.py").write_text(
        "import cupy, cupyx, cupy_pools\n"
        "from cupy_pools._simulator.gpu import SimulatedGpu\n"
        "pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()\n"
        "pool._driver = pinned._driver = SimulatedGpu()\n"
        "pool._succeed([])\n"  # CuPy's own cannot be asked without a GPU
        "with cupy_pools.scope('setup'): cupy.empty(1 << 20, 'u1')\n"
        "cupyx.empty_pinned(2048, 'u1')\n"
    )
    report = python("-m", "cupy_pools", "run", "--sites", "job.py").stderr
    assert (
        "  phases        setup  peak 1.0 MiB, 1 allocation in 1 call\n"
        f"  at the peak   1.0 MiB in 1 block from {tmp_path / 'job.py'}:6, calling cupy.empty\n"
    ) in report
    assert report.endswith(
        f"  at the peak   2.0 KiB in 1 block from {tmp_path / 'job.py'}:7, "
        "calling cupyx.empty_pinned\n"
    )


def test_the_demo_shows_the_lines_of_its_simulation(python):
    report = python("-m", "cupy_pools", "demo", CUPY_POOLS_SITES="1").stderr
    assert "ising.py:" in report[report.index("at the peak") :].splitlines()[0]


def test_sites_is_a_switch():
    with pytest.raises(TypeError, match="sites='no' is not True or False"):
        HostMemoryPool(sites="no")


def solver(pool):
    """Return the names of an installed library whose functions allocate through a helper."""
    names = {"__name__": "solver.linear._cg", "pool": pool}
    source = "def _work(n): return pool.malloc(n)\n" + "".join(
        f"def {name}(n): return _work(n)\n" for name in ("cg", "lu", "qr")
    )
    exec(compile(source, "/site-packages/solver/linear/_cg.py", "exec"), names)
    return names


@pytest.mark.no_cupy
@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        ("cg(3072)", "1 block from job.py:1, calling solver.linear.cg"),
        ("cg(1024), lu(2048)", "job.py:1, calling solver.linear.lu and solver.linear.cg"),
        ("cg(512), lu(512), qr(2048)", "job.py:1, calling solver.linear.qr and 2 others"),
        ("pool.empty(3072, 'u1')", "1 block from job.py:1"),
    ],
)
def test_a_leak_names_the_users_line_and_its_calls(statement, ending):
    pool = HostMemoryPool()
    with pytest.raises(RuntimeError) as caught, scope("s", pool=pool, leaks="raise") as phase:
        _held = eval(compile(statement, "job.py", "eval"), solver(pool) | {"__name__": "job"})
    assert str(caught.value).endswith(ending)
    (leak,) = phase.leaks
    assert (leak.file, leak.line, leak.nbytes) == ("job.py", 1, 3072)
    assert pickle.loads(pickle.dumps(leak)).calls == leak.calls


def test_the_error_names_the_call_and_the_json_has_each_stack_of_a_line(gpu):
    pool = gpu.pool(limit=4 * MIB, sites=True)
    cg = solver(pool)["cg"]

    def step(size):
        return cg(size), here()

    (_small, line), first = step(MIB), here()
    _large, second = step(2 * MIB), here()
    with pytest.raises(MemoryError) as caught:
        step(4 * MIB)
    assert f"2 blocks from {__file__}:{line}, calling solver.linear.cg\n" in str(caught.value)
    (site,) = entry_of(pool)["sites"]
    assert site["calls"] == ["solver.linear.cg"]
    assert [
        (one["nbytes"], one["count"], one["site"], [f["line"] for f in one["frames"][:4]])
        for one in site["stacks"]
    ] == [(2 * MIB, 1, 2, [1, 2, line, second]), (MIB, 1, 2, [1, 2, line, first])]
    assert site["stacks"][0]["frames"][0] == {
        "file": "/site-packages/solver/linear/_cg.py",
        "line": 1,
        "function": "_work",
        "module": "solver.linear._cg",
    }
