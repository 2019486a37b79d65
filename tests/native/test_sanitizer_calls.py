"""What compute-sanitizer would hear, through a library that stands in for it."""

import random

import pytest
from compiling import STRICT, build
from debugging import SIZES

from cupy_pools._debug import sanitizer
from cupy_pools._driver import nvtx

pytestmark = [pytest.mark.segments, pytest.mark.usefixtures("tool")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build("cc", tmp_path_factory.mktemp("nvtx") / "tool.so", *STRICT, "nvtx_tool.c")


class Tool:
    """Follows the calls, and fails on any that the sanitizer would refuse."""

    def __init__(self, capfd):
        self._capfd = capfd
        self.heaps, self._regions = {}, {}

    def regions(self):
        for line in self._capfd.readouterr().out.splitlines():
            name, *words = line.split()
            if name != "domain":
                getattr(self, f"_{name}")(*map(int, words))
        return self._regions

    def _heap(self, start, size):
        self.heaps[start] = size

    def _add(self, start, size, heap):
        assert heap <= start < start + size <= heap + self.heaps[heap]
        assert not any(at < start + size and start < at + n for at, n in self._regions.items())
        self._regions[start] = size

    def _remove(self, start):
        del self._regions[start]

    def allows(self, start, size=1):
        return any(at <= start <= at + n - size for at, n in self.regions().items())


@pytest.fixture
def tool(library, monkeypatch, capfd):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(library))
    monkeypatch.setenv("NV_SANITIZER_INJECTION_PORT_BASE", "49152")
    yield Tool(capfd)
    nvtx.sanitizer.cache_clear()
    sanitizer.warn_of_hidden_errors.cache_clear()


def test_a_tool_that_refuses_the_calls_gets_a_warning(gpu, tool, monkeypatch, tmp_path):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(tmp_path / "missing.so"))
    with pytest.warns(RuntimeWarning, match="only guards check them: .*missing.so"):
        gpu.pool(debug=True).malloc(1000)
    assert gpu.calls["scan"] > 0


@pytest.mark.parametrize("has_domains", [False, True])
def test_each_block_is_seen_at_its_exact_size_until_it_is_dropped(
    gpu, tool, monkeypatch, has_domains
):
    if has_domains:
        monkeypatch.setenv("TOOL_HAS_DOMAINS", "1")
    pool = gpu.pool(debug=True)
    blocks = [(pool.malloc(size), size) for size in SIZES for _ in range(3)]
    assert tool.regions() == {block.ptr: size for block, size in blocks}
    assert sum(tool.heaps.values()) == pool.stats().reserved_bytes
    for block, size in blocks:
        assert not tool.allows(block.ptr + size)
        assert not tool.allows(block.ptr - 1)
    del block, blocks
    assert tool.regions() == {}
    pool.check()
    assert gpu.calls["scan"] == 0  # the tool would take it for an error


@pytest.mark.parametrize("protect_graphs", [True, "share"])
def test_what_a_living_graph_uses_stays_allowed(gpu, tool, protect_graphs):
    pool = gpu.pool(debug=True, protect_graphs=protect_graphs)
    choice, graphs, plain = random.Random(0).choice, [], []
    with gpu.stream() as stream:
        for _ in range(12):
            stream.begin_capture()
            used = []
            for _ in range(6):
                block = pool.malloc(size := choice([100, 3000, 70_000]))
                used.append((block.ptr, size))
            del block
            graphs = [*graphs[-1:], (stream.end_capture(), used)]
            stream.synchronize()
            pool.stats()
            plain.append(pool.malloc(size := choice([20_000, 30_001])))
            assert tool.regions()[plain[-1].ptr] == size
            assert not tool.allows(plain[-1].ptr + size)
            assert all(tool.allows(*extent) for _, used in graphs for extent in used)


@pytest.mark.parametrize("name", ["NV_SANITIZER_INJECTION_PORT_BASE", "NVTX_INJECTION64_PATH"])
def test_guards_stay_on_under_a_profiler_or_without_nvtx(gpu, tool, monkeypatch, name):
    monkeypatch.delenv(name)
    pool = gpu.pool(debug=True)
    _block = pool.malloc(1000)
    assert (tool.regions(), gpu.calls["scan"]) == ({}, 1)


def test_one_warning_without_debug_mode_gives_the_command(gpu, tool, monkeypatch, recwarn):
    monkeypatch.setattr("sys.orig_argv", ["python", "my job.py", "-n"])
    gpu.pool(debug=True).malloc(1)
    assert not recwarn
    gpu.pool().malloc(1)
    gpu.pool().malloc(1)
    (warning,) = recwarn
    command = "compute-sanitizer --nvtx yes cupy-pools run --debug 'my job.py' -n"
    assert command in str(warning.message)
