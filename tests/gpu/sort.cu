// thrust::sort with its scratch from a pool, as a native library would call it.
#include <cupy_pools.hpp>

#include <thrust/sort.h>
#include <thrust/system/cuda/execution_policy.h>

#include <string>
#include <thread>

static std::string sort(int *keys, size_t count, cudaStream_t stream) {
    try {
        cupy_pools::scratch scratch(nullptr, stream);
        thrust::sort(thrust::cuda::par(scratch).on(stream), keys, keys + count);
    } catch (const std::bad_alloc &error) {
        return std::string("bad_alloc: ") + error.what();
    } catch (const std::exception &error) {
        return error.what();
    }
    return "sorted";
}

extern "C" int start() { return cupy_pools_import(); }

extern "C" PyObject *sort_keys(int *keys, size_t count, cudaStream_t stream, int in_thread) {
    std::string outcome;
    Py_BEGIN_ALLOW_THREADS
    if (in_thread) {
        std::thread([&] { outcome = sort(keys, count, stream); }).join();
    } else {
        outcome = sort(keys, count, stream);
    }
    Py_END_ALLOW_THREADS
    return PyUnicode_FromString(outcome.c_str());
}
