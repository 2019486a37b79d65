/* A second file of the extension, as `nvcc --default-stream per-thread` would compile it. */
#define CUDA_API_PER_THREAD_DEFAULT_STREAM 1
#include <cupy_pools.h>

void *allocate_per_thread(PyObject *pool, size_t size) {
    return cupy_pools_allocate(pool, size, CUPY_POOLS_CURRENT_DEVICE, NULL);
}
