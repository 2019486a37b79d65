"""Real PyTorch and Numba on the pool. Each test has a process, since the choice is for good."""

import importlib.util
import textwrap

import pytest

BOTH = """
import cupy, cupy_pools, numpy as np, torch
from numba import cuda
cupy_pools.torch.install()
cupy_pools.numba.install()
pool = cupy.get_default_memory_pool()
"""


@pytest.fixture
def program(python, tmp_path):
    for package in ("torch", "numba"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")

    def run(code, **variables):
        (tmp_path / "job.py").write_text(BOTH + textwrap.dedent(code))
        result = python("job.py", **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.whole_card
def test_three_libraries_take_turns_with_most_of_the_card(program):
    code = """
        import itertools
        turns = (
            lambda size: cupy.ones(size, "u1"),
            lambda size: torch.ones(size, dtype=torch.uint8, device="cuda"),
            lambda size: cuda.device_array(size, "u1"),
        )
        for turn in turns:
            turn(1 << 20)
        ballast = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - (6 << 30))
        for order in itertools.permutations(turns):
            for turn in order:
                turn(4 << 30)
        print(pool.stats().peak_live_bytes >> 30)
        """
    assert program(code) == "4\n"


def test_running_out_is_a_python_error(program):
    code = """
        pool.set_limit("64MiB")
        try:
            torch.empty(1 << 30, device="cuda")
        except RuntimeError as error:
            print(str(error)[:18], torch.ones(4, device="cuda").sum().item())
        """
    assert program(code) == "CUDA out of memory 4.0\n"


def test_record_stream_protects_a_slow_reader(program):
    code = """
        reader, result = torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda")
        source = torch.ones(1 << 20, device="cuda")
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(reader):
            torch.cuda._sleep(400_000_000)
            result.copy_(source)
        source.record_stream(reader)
        del source
        later = [torch.zeros(1 << 20, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        print(result.min().item())
        """
    assert program(code) == "1.0\n"


def test_cuda_refuses_a_stream_the_event_of_another_gpu():
    """That is how PyTorch's adaptor finds the device of a recorded stream."""
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        stream = cupy.cuda.Stream()
    with cupy.cuda.Device(0), pytest.raises(RuntimeError):
        cupy.cuda.runtime.eventRecord((event := cupy.cuda.Event()).ptr, stream.ptr)
    assert event.done  # and the error is not a lasting one


@pytest.mark.needs("captures")
def test_a_graph_with_a_backward_pass_leaves_later_tensors_alone(program):
    code = """
        weights = torch.ones(1 << 20, device="cuda", requires_grad=True)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            (3 * weights).square().sum().backward()
        weights.grad = None
        with torch.cuda.graph(graph, stream=stream):
            (3 * weights).square().sum().backward()
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            later = [torch.full((1 << 20,), 7.0, device="cuda") for _ in range(8)]
            graph.replay()
            print(weights.grad.unique().tolist(), torch.cat(later).unique().tolist())
        """
    assert program(code) == "[18.0] [7.0]\n"


def test_a_block_that_numba_drops_is_not_reused_under_its_kernel(program):
    code = """
        @cuda.jit
        def copy_late(source, target, naps):
            for _ in range(naps):
                cuda.nanosleep(1_000_000)
            target[cuda.grid(1)] = source[cuda.grid(1)]

        owner = cupy.cuda.Stream(non_blocking=True)
        stream, source = cuda.external_stream(owner.ptr), cuda.to_device(np.ones(256))
        target = cuda.device_array(256)
        cuda.synchronize()
        copy_late[1, 256, stream](source, target, 200)
        del source
        later = [cuda.to_device(np.zeros(256)) for _ in range(4)]
        cuda.synchronize()
        print(target.copy_to_host().min())
        """
    assert program(code) == "1.0\n"


@pytest.mark.parametrize(
    "kind", ["malloc", pytest.param("vmm", marks=pytest.mark.needs("virtual memory"))]
)
def test_another_process_opens_numbas_handle(program, kind):
    code = """
        import multiprocessing

        def total(handle):
            with handle as array:
                return array.copy_to_host().sum()

        if __name__ == "__main__":
            neighbour, array = cuda.to_device(np.ones(999)), cuda.to_device(np.arange(1000))
            with multiprocessing.get_context("spawn").Pool(1) as workers:
                print(workers.apply(total, (array[10:].get_ipc_handle(),)))
        """
    assert program(code, CUPY_POOLS_BACKING=kind) == f"{sum(range(10, 1000))}\n"
