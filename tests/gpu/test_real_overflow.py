"""Arrays that lie partly in host memory. A limit stands in for a full card."""

import cupy
import numpy as np
import pytest

import cupy_pools

MIB = 1 << 20
LIMIT = 256 * MIB
DEVICE_MEMORY = 2  # cudaMemoryTypeDevice

pytestmark = [
    pytest.mark.needs("virtual memory"),
    pytest.mark.filterwarnings("ignore:.*is in host memory", "ignore:.*communication buffers"),
]


def install(backing, **options):
    if backing == "malloc":
        pytest.skip("overflow needs the arena")
    pool = cupy_pools.MemoryPool(**options)
    return cupy_pools.install(pool, report=False).device


@pytest.fixture
def pool(backing):
    yield install(backing, limit=LIMIT, overflow="2GiB")
    cupy.fft.config.get_plan_cache().clear()


@pytest.fixture(params=[0, 8 * MIB], ids=["wholly", "partly"])
def overflowed(pool, request):
    """Upload an array of over 8 MiB so that its end, or all of it, is on the host."""
    ballast = cupy.empty(LIMIT - request.param, cupy.uint8)

    def upload(values):
        array = cupy.asarray(values)
        assert pool.stats().overflow_bytes >= array.nbytes - request.param > 0
        return array

    yield upload
    del ballast


def goes_through_kernels_and_get(pool, nbytes):
    array = cupy.empty(nbytes // 4, cupy.int32)
    assert 0 < pool.stats().overflow_bytes < nbytes // 5
    array.fill(1)
    array *= 3
    array[-5:] += 1
    assert int(array.sum(dtype=cupy.int64)) == 3 * array.size + 5
    for start in range(0, array.size, 256 * MIB):
        assert array[start : start + 256 * MIB].get().min() >= 3
    assert array[-6:].get().tolist() == [3, 4, 4, 4, 4, 4]
    return array


def test_an_array_of_more_than_the_limit(pool):
    array = goes_through_kernels_and_get(pool, int(1.2 * LIMIT))
    assert array.get().sum(dtype=np.int64) == 3 * array.size + 5
    assert pool.stats().peak_reserved_bytes <= LIMIT
    assert cupy.cuda.runtime.pointerGetAttributes(array.data.ptr).type == DEVICE_MEMORY


@pytest.mark.whole_card
def test_an_array_of_more_than_the_card_has_free(pool, backing):
    goes_through_kernels_and_get(pool, int(1.2 * LIMIT))  # loads the kernels
    cupy_pools.uninstall()  # or the next pool would take over the limit
    free = 2048 * MIB
    _ballast = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - free)
    goes_through_kernels_and_get(install(backing, overflow="1GiB"), int(1.2 * free))


def test_copies_in_each_direction(overflowed):
    values = np.arange(8 * MIB, dtype=np.int32)
    array = overflowed(values)
    assert np.array_equal(array.copy().get(), values)
    array[-1000:].set(values[:1000])
    assert np.array_equal(array[-1000:].get(), values[:1000])
    array.data.memset(0, array.nbytes)
    assert not array.get().any()


def test_fft(overflowed):
    values = np.random.default_rng(0).standard_normal(2 * MIB) + 0j
    assert np.allclose(cupy.fft.fft(overflowed(values)).get(), np.fft.fft(values), atol=1e-6)


def test_matmul(overflowed):
    values = np.random.default_rng(0).standard_normal((1536, 1536))
    array = overflowed(values)
    assert np.allclose((array @ array).get(), values @ values)


def test_sort(overflowed):
    values = np.random.default_rng(0).integers(1 << 30, size=4 * MIB)
    array = overflowed(values)
    array.sort()
    assert np.array_equal(array.get(), np.sort(values))


def test_a_graph_with_temporaries_on_the_host(pool, overflowed):
    array = overflowed(np.zeros(8 * MIB, np.int32))

    def step():
        cupy.add(array * 2, 1, out=array)

    step()  # compiles
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        pool.free_all_blocks()
        bystander = cupy.full(8 * MIB, -1, cupy.int32)
        for _ in range(2):
            graph.launch(stream)
        assert (array.get() == 7).all()
        assert (bystander.get() == -1).all()


class WithInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("part", [slice(None), slice(-1000, None)], ids=["all", "the end"])
@pytest.mark.parametrize("way", ["dlpack", "interface", "torch dlpack", "torch interface"])
def test_other_libraries_get_the_same_memory(overflowed, way, part):
    """CUDA calls the end host memory, which is what could mislead them."""
    array = overflowed(np.ones(8 * MIB, np.int32))[part]
    is_dlpack = way.endswith("dlpack")
    if way.startswith("torch"):
        torch = pytest.importorskip("torch")
        other = torch.from_dlpack(array) if is_dlpack else torch.as_tensor(array, device="cuda")
        assert other.is_cuda
    else:
        other = cupy.from_dlpack(array) if is_dlpack else cupy.asarray(WithInterface(array))
        assert other.device == array.device
    other += 1
    cupy.cuda.Device().synchronize()
    assert int(other.sum()) == 2 * array.size
    assert (array.get() == 2).all()


def test_host_pages_stay_mapped_under_a_running_kernel(pool, slow_copy, overflowed):
    target = cupy.zeros(1024, cupy.int32)
    source = overflowed(np.full(8 * MIB, 7, np.int32))
    slow_copy(source[-1024:], target)
    del source
    assert pool.trim() > 0
    assert set(target.tolist()) == {7}


def test_an_export_is_refused(overflowed):
    with pytest.raises(ValueError, match="overflow has put part of it in host memory"):
        cupy_pools.ipc.export(overflowed(np.zeros(8 * MIB, np.int32)))
