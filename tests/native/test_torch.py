"""PyTorch's adaptor on the simulated device, called from C++ as PyTorch calls it."""

import ctypes
import gc
import itertools
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

import pytest
from compiling import STRICT, build
from stand_in_torch import make_torch

import cupy_pools
from cupy_pools import _install
from cupy_pools._backings import sharing_signs
from cupy_pools._native.adaptors.numba_blocks import NumbaBlocks
from cupy_pools._simulator.state import GLOBAL_MODE
from cupy_pools._simulator.streams import ExternalStream, Stream

MIB = 1 << 20
every_tier = pytest.mark.parametrize("size", [1024, 40_960, 8 * MIB])


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    target = tmp_path_factory.mktemp("torch") / "caller.so"
    library = ctypes.CDLL(build("c++", target, *STRICT, "-pthread", "torch_caller.cpp"))
    library.allocate.restype = library.record_stream.restype = ctypes.c_bool
    library.empty_cache.restype = ctypes.c_bool
    library.last_exception.restype = ctypes.c_char_p
    return library


@pytest.fixture(autouse=True)
def not_installed(monkeypatch):
    monkeypatch.setattr(cupy_pools.torch, "_allocator", None)
    monkeypatch.setattr(_install, "_followers", [])


class Torch:
    """Its calls release the GIL, as PyTorch's operators do."""

    def __init__(self, caller, plugged, gpu):
        self.caller, self.plugged, self.gpu = caller, plugged, gpu
        self.live = {}

    def check(self, succeeded):
        if not succeeded:
            raise RuntimeError(self.caller.last_exception().decode())

    def empty(self, size, stream=0, device=0):
        address = c_void_p()
        arguments = c_size_t(size), device, c_void_p(stream), ctypes.byref(address)
        self.check(self.caller.allocate(self.plugged.allocate, *arguments))
        if size:
            self.live[address.value] = size, device, stream
        return address.value

    def drop(self, address):
        self.plugged.free(address, *self.live.pop(address))

    def record_stream(self, address, stream):
        function = self.plugged.record_stream
        self.check(self.caller.record_stream(function, c_void_p(address), c_void_p(stream)))

    def launch(self, address, stream):
        with ExternalStream(self.gpu, stream or 1):
            self.gpu.touch(self.gpu.array(address, self.live[address][0]))

    def temporary(self, size, stream=0):
        address = self.empty(size, stream)
        self.launch(address, stream)
        self.drop(address)
        return address


def install(pool):
    installation = cupy_pools.install(pool, False, report=False)
    pool._succeed([])  # CuPy's own pool needs a GPU
    return installation


@pytest.fixture
def plug(caller, monkeypatch):
    made = []

    def plug_into(pool):
        monkeypatch.setitem(sys.modules, "torch", torch := make_torch())
        install(pool)
        cupy_pools.torch.install()
        made.append(Torch(caller, *torch.plugged, pool._driver))
        return made[-1]

    yield plug_into
    for torch in made:
        for address in list(torch.live):
            torch.drop(address)


def test_a_tensor_counts_like_an_array_and_shares_its_cache(gpu, plug, use):
    torch = plug(pool := gpu.pool())
    with cupy_pools.scope("forward") as scope:
        address = torch.empty(4 * MIB)
        assert pool.used_bytes() == 4 * MIB
        torch.drop(address)
    assert scope.peak_bytes == 4 * MIB
    assert use(pool, 4 * MIB).ptr == address
    assert pool.stats().driver_allocations == 1


def test_an_empty_tensor_takes_nothing(gpu, plug):
    torch = plug(pool := gpu.pool())
    assert torch.empty(0) is None
    torch.plugged.free(None, 0, 0, None)
    assert pool.stats().allocations == 0


def test_running_out_throws_the_explanation_and_the_program_goes_on(gpu, plug):
    torch = plug(gpu.pool(limit="8MiB"))
    held = torch.empty(6 * MIB)
    with pytest.raises(RuntimeError, match=r"(?s)^CUDA out of memory\. .*Raise the limit"):
        torch.empty(6 * MIB)
    torch.drop(held)
    assert torch.empty(6 * MIB) == held


def test_a_negative_size_is_refused(gpu, plug):
    with pytest.raises(RuntimeError, match=r"^OverflowError: cannot allocate"):
        plug(gpu.pool()).empty(-8)  # as from `caching_allocator_alloc`


def test_another_failure_is_not_called_running_out(gpu, plug):
    torch = plug(gpu.pool())
    gpu.fail("ensure_context", error=OSError)
    with pytest.raises(RuntimeError, match=r"^OSError: injected failure of ensure_context$"):
        torch.empty(MIB)


@every_tier
def test_memory_stays_with_its_stream_whatever_cupys_is(gpu, plug, use, size):
    torch, side, cupys = plug(pool := gpu.pool()), Stream(gpu), gpu.stream()
    with cupys:
        addresses = [torch.temporary(size, handle) for handle in (0, side.ptr) * 2]
        assert use(pool, size).ptr not in addresses
        assert gpu.current_stream(0) is cupys
    assert addresses[:2] == addresses[2:]
    assert addresses[0] != addresses[1]
    assert (pool.stats().events, pool.stats().barriers) == (0, 0)


@every_tier
@pytest.mark.parametrize("default_reads", [False, True])
def test_a_recorded_stream_holds_the_memory_until_it_has_passed(gpu, plug, size, default_reads):
    torch, side = plug(pool := gpu.pool()), Stream(gpu)
    home, reader = (side.ptr, 0) if default_reads else (0, side.ptr)
    address = torch.empty(size, home)
    torch.launch(address, reader)
    torch.record_stream(address, reader)
    torch.drop(address)
    assert torch.temporary(size, home) != address
    torch.record_stream(torch.empty(512, home), reader)  # as the next step does
    assert pool.stats().waiting_bytes >= size
    (gpu.null if default_reads else side).finish()
    pool.stats()
    assert address in [torch.empty(size, home) for _ in range(2)]
    assert pool.stats().barriers == 0


def test_the_default_stream_of_another_gpu_can_be_recorded(make_gpu, plug):
    gpu = make_gpu(devices=2)
    torch = plug(pool := gpu.pool())
    address = torch.empty(4 * MIB)
    with gpu.device(1):
        torch.launch(address, 0)
    torch.record_stream(address, 0)
    torch.drop(address)
    gpu.null.finish()
    assert pool.stats().waiting_bytes == 4 * MIB
    with gpu.device(1):
        gpu.null.finish()
    assert pool.stats().waiting_bytes == 0


@pytest.mark.parametrize(("home", "readers"), [(0, 0), (1, 1), (0, 1)])
def test_a_stream_that_only_reads_holds_little_with_several_gpus(make_gpu, plug, home, readers):
    gpu = make_gpu(devices=2)
    torch = plug(pool := gpu.pool())
    torch.empty(512, device=1 - home)
    with gpu.device(readers):
        reader = Stream(gpu)
    for _ in range(20):
        address = torch.empty(4 * MIB, device=home)
        torch.launch(address, reader.ptr)
        torch.record_stream(address, reader.ptr)
        torch.drop(address)
        reader.finish()
    assert (pool.stats(home).peak_reserved_bytes, pool.stats(home).barriers) == (8 * MIB, 0)
    if readers != home:  # the one call that is made to see whether it fails
        assert gpu.violations.pop() == f"stream {reader.ptr} was given an event of device 0"


@pytest.mark.parametrize(("devices", "are_peers"), [(1, False), (2, True), (2, False)])
def test_gpus_that_are_not_peers_rule_out_the_arena(make_gpu, plug, devices, are_peers):
    gpu = make_gpu(devices=devices)
    gpu.has_peer_access = are_peers
    plug(gpu.pool()).empty(MIB)
    assert bool(sharing_signs.notices) == (devices == 2 and not are_peers)


def test_recording_memory_from_elsewhere_does_nothing(gpu, plug, use):
    torch, side = plug(pool := gpu.pool()), Stream(gpu)
    torch.record_stream(use(pool, MIB).ptr, side.ptr)
    assert (pool.stats().waiting_bytes, pool.used_bytes()) == (0, 0)


def test_a_tensor_lies_on_the_device_that_was_named(make_gpu, plug):
    gpu = make_gpu(devices=2)
    torch = plug(pool := gpu.pool())
    address = torch.empty(MIB, device=1)
    assert (pool.stats(1).live_bytes, pool.stats(0).live_bytes) == (MIB, 0)
    torch.drop(address)
    assert (pool.stats(1).live_bytes, gpu.current_device()) == (0, 0)


@pytest.mark.parametrize("is_cupys", [False, True])
def test_a_tensor_may_outlive_its_stream(gpu, plug, use, is_cupys):
    torch, stream = plug(pool := gpu.pool()), gpu.stream() if is_cupys else Stream(gpu)
    if is_cupys:
        with stream:
            use(pool, 512)
    address = torch.empty(4 * MIB, stream.ptr)
    torch.launch(address, stream.ptr)
    del stream
    gc.collect()
    torch.drop(address)  # the fixture would see the dead handle being used
    assert torch.temporary(4 * MIB) != address
    assert pool.used_bytes() == 0


@every_tier
def test_a_graph_keeps_its_temporaries_and_reuses_them_itself(gpu, plug, size):
    torch, stream = plug(pool := gpu.pool()), Stream(gpu)
    stream.begin_capture()
    captured = {torch.temporary(size, stream.ptr) for _ in range(3)}
    graph = stream.end_capture()
    assert len(captured) == 1
    torch.plugged.empty_cache()
    graph.launch(gpu.null)
    assert captured.isdisjoint(torch.temporary(size, one) for one in (0, stream.ptr))
    assert pool.stats().graph_bytes >= size
    del graph
    gpu.null.synchronize()
    assert pool.stats().graph_bytes == 0


def test_no_graph_overwrites_the_result_of_another_model(gpu, plug):
    """The same line of PyTorch makes a temporary of the first, and the second's result."""
    torch, stream = plug(gpu.pool(protect_graphs="share")), Stream(gpu)
    stream.begin_capture()
    temporary = torch.temporary(4 * MIB, stream.ptr)
    torch.empty(512, stream.ptr)
    _deep = stream.end_capture()
    stream.begin_capture()
    assert torch.empty(4 * MIB, stream.ptr) != temporary
    stream.end_capture()


@pytest.mark.parametrize("protect_graphs", [True, "share"])
def test_the_advice_on_its_graphs_is_to_drop_them(gpu, plug, monkeypatch, protect_graphs):
    pool, stream = gpu.pool(limit=12 * MIB, protect_graphs=protect_graphs), Stream(gpu)
    torch = plug(pool)
    cuda = make_torch(is_initialized=True).cuda
    cuda.memory_reserved = lambda _device: 0
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    stream.begin_capture()
    torch.temporary(8 * MIB, stream.ptr)
    graph = stream.end_capture()
    with pytest.raises(RuntimeError, match="only dropping them helps"):
        torch.empty(8 * MIB)
    del graph
    assert torch.empty(8 * MIB)


def test_a_capture_is_refused_if_the_pool_would_not_protect_it(gpu, plug):
    torch, stream = plug(gpu.pool(protect_graphs=False)), Stream(gpu)
    torch.temporary(MIB, stream.ptr)
    stream.begin_capture()
    with pytest.raises(RuntimeError, match="protect_graphs=False"):
        torch.empty(MIB, stream.ptr)
    stream.end_capture()


def test_threads_that_python_has_never_seen_allocate_beside_cupy(gpu, plug, caller):
    torch = plug(pool := gpu.pool())
    arguments = torch.plugged.allocate, torch.plugged.free, c_size_t(MIB), 100
    with ThreadPoolExecutor(2) as threads:
        passes = [threads.submit(caller.churn_on_a_thread, *arguments) for _ in range(2)]
        for _ in range(200):
            pool.malloc(MIB)
    assert [one.result() for one in passes] == [100, 100]
    assert (pool.stats().allocations, pool.used_bytes()) == (400, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_loader_drops_tensors_without_calling_cuda(gpu, plug, use):
    torch, stream = plug(pool := gpu.pool()), gpu.stream()
    with stream:
        use(pool, 512)
    address, calls = torch.empty(MIB, stream.ptr), gpu.calls.copy()
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.drop(address)
            torch.plugged.empty_cache()
            with pytest.raises(RuntimeError, match="CUDA does not survive a fork"):
                torch.empty(MIB)
            status = int(gpu.calls != calls)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_empty_cache_flushes_every_gpu(make_gpu, plug):
    gpu = make_gpu(devices=3)
    torch = plug(gpu.pool())
    for device in (0, 2):
        torch.drop(torch.empty(4 * MIB, device=device))
    torch.plugged.empty_cache()
    assert (gpu.allocated, gpu.active_devices()) == ([0, 0, 0], [0, 2])


def test_a_flush_that_fails_throws(gpu, plug, caller):
    torch = plug(gpu.pool(backing="vmm"))
    torch.temporary(4 * MIB)
    gpu.fail("barrier", error=OSError)
    with pytest.raises(RuntimeError, match="injected failure of barrier"):
        torch.check(caller.empty_cache(torch.plugged.empty_cache))


def test_a_finalizer_may_empty_the_cache_at_exit(python):
    code = """
        import gc, os, sys, stand_in_torch, cupy_pools
        torch = sys.modules["torch"] = stand_in_torch.make_torch()
        cupy_pools.torch.install()
        class Model:
            calls = gc.collect, torch.plugged[0].empty_cache, os.write
            def __del__(self):
                collect, flush, write = self.calls
                collect()
                flush()
                write(1, b"flushed")
        sys.model = Model()  # it outlives the globals of every module
        """
    result = python(code=code, CUPY_POOLS_REPORT="0")
    assert (result.returncode, result.stdout, result.stderr) == (0, "flushed", "")


def test_tensors_follow_the_installed_pool_and_go_back_to_their_own(gpu, plug):
    torch, second = plug(first := gpu.pool()), gpu.pool()
    old = torch.empty(MIB)
    with install(second):
        new = torch.empty(2 * MIB)
        assert (first.used_bytes(), second.used_bytes()) == (MIB, 2 * MIB)
    first._succeed([])
    torch.drop(old)
    torch.drop(new)
    cupy_pools.uninstall()
    torch.empty(3 * MIB)
    assert (first.used_bytes(), second.used_bytes()) == (3 * MIB, 0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_cupy_and_two_streams_of_pytorch_take_turns_on_a_small_card(make_gpu, plug, order):
    gpu = make_gpu(6 << 30)
    torch, side = plug(pool := gpu.pool()), Stream(gpu)
    turns = (
        lambda: gpu.touch(gpu.array(pool.malloc(4 << 30).ptr, 4 << 30)),
        lambda: torch.temporary(4 << 30),
        lambda: torch.temporary(4 << 30, side.ptr),
    )
    for turn in order * 2:
        turns[turn]()
    assert pool.stats().peak_reserved_bytes == 4 << 30


class MixedProgram:
    """Random steps of all three libraries. The simulator judges each reuse."""

    def __init__(self, gpu, pool, torch, seed):
        self.gpu, self.pool, self.torch, self.random = gpu, pool, torch, random.Random(seed)
        self.numba = NumbaBlocks(pool._current())
        self.sides = [Stream(gpu), Stream(gpu)]
        self.handles = [0, *(side.ptr for side in self.sides)]
        self.tensors, self.arrays, self.graphs = [], [], []

    def on(self, handle):
        return ExternalStream(self.gpu, handle or 1)

    def use(self, address, size, handle):
        with self.on(handle):
            self.gpu.touch(array := self.gpu.array(address, size))
        return array

    def size(self):
        return self.random.choice([512, 40_960, MIB, 3 * MIB, 9 * MIB])

    def tensor(self, handle):
        address = self.torch.empty(size := self.size(), handle)
        return address, self.use(address, size, handle)

    def step(self):
        choose = self.random.choice
        step, handle = self.random.randrange(10), choose(self.handles)
        if step < 2:
            self.tensors.append(self.tensor(handle))
        elif step == 2 and self.tensors:
            address, array = choose(self.tensors)
            self.on(handle).wait_for(self.on(self.torch.live[address][2]))
            with self.on(handle):
                self.gpu.touch(array)
            self.torch.record_stream(address, handle)
        elif step == 3:
            block = self.numba.allocate(size := self.size(), 10, 20 * MIB)
            self.use(block.ptr, size, handle)
            self.arrays.append(block)
        elif step == 4:
            self.arrays.append(pointer := self.pool.malloc(size := self.size()))
            self.gpu.touch(self.gpu.array(pointer.ptr, size))
        elif step == 5 and handle:
            self.capture(handle)
        elif step == 6 and self.graphs:
            choose(self.graphs).launch(self.on(handle))
        elif step == 7:
            choose([self.on(handle).finish] * 4 + [self.torch.plugged.empty_cache])()
        for held in self.arrays, self.graphs, self.tensors:
            while len(held) > self.random.randrange(1, 6):
                dropped = held.pop(self.random.randrange(len(held)))
                if held is self.tensors:
                    self.torch.drop(dropped[0])

    def capture(self, handle):
        self.on(handle).begin_capture(GLOBAL_MODE)
        try:
            for _ in range(self.random.randrange(1, 4)):
                self.tensors.append(self.tensor(handle))
                if self.random.random() < 0.6:
                    self.torch.drop(self.tensors.pop()[0])
        finally:
            self.graphs.append(self.on(handle).end_capture())


@pytest.mark.filterwarnings("ignore:cupy_pools")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backing": "vmm"},
        {"overflow": "1GiB"},
        {"protect_graphs": "share"},
        {"debug": True},
        {"reserve": "16MiB"},
    ],
    ids=str,
)
def test_three_libraries_never_meet_in_one_block(make_gpu, plug, options, seed):
    gpu = make_gpu(48 * MIB, granularity=2 * MIB, per_thread_default=bool(seed % 2))
    pool = gpu.pool(**options)
    program = MixedProgram(gpu, pool, plug(pool), seed)
    for _ in range(200):
        try:
            program.step()
        except (MemoryError, RuntimeError) as error:
            if "Out of memory" not in str(error):
                raise
    assert pool.stats().allocations > 50
    assert gpu.violations == []


def test_installing_twice_plugs_in_once_and_calls_no_driver(gpu, plug):
    plug(gpu.pool())
    cupy_pools.torch.install()
    assert len(sys.modules["torch"].plugged) == 1
    assert not gpu.calls


@pytest.mark.parametrize(
    ("torch", "error", "words"),
    [
        (make_torch(is_initialized=True), RuntimeError, "too late.*run --torch"),
        (make_torch(is_built=False), RuntimeError, "built without CUDA"),
        (None, ModuleNotFoundError, "pip install torch"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(monkeypatch, torch, error, words):
    monkeypatch.setitem(sys.modules, "torch", torch)
    with pytest.raises(error, match=words):
        cupy_pools.torch.install()
    assert _install.installed_pool() is None


def test_run_plugs_into_the_program_and_its_workers_at_the_import(python, tmp_path):
    (tmp_path / "torch.py").write_text(
        "import stand_in_torch\nglobals().update(vars(stand_in_torch.make_torch()))"
    )
    (tmp_path / "job.py").write_text(
        "import subprocess, sys\n"
        "assert 'cupy' not in sys.modules\n"
        "import torch\n"
        "print(len(torch.plugged), flush=True)\n"
        "sys.argv[1:] and subprocess.run([sys.executable, 'job.py'], check=True)"
    )
    run = "-m", "cupy_pools", "run", "--no-report"
    assert python(*run, "--torch", "job.py", "and a worker").stdout == "1\n1\n"
    assert python(*run, "job.py").stdout == "0\n"
