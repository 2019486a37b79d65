// Uses cupy_pools.hpp. Each function calls `look` at the moments that a test examines.
#include <cupy_pools.hpp>
#include <list>
#include <numeric>

static void call(PyObject *look) { Py_XDECREF(PyObject_CallNoArgs(look)); }

extern "C" {

int start() { return cupy_pools_import(); }

long sum_in_containers(PyObject *pool, PyObject *look) {
    cupy_pools::allocator<long> source(pool);
    std::vector<long, cupy_pools::allocator<long>> numbers(1024, 0, source);
    std::iota(numbers.begin(), numbers.end(), 1);
    std::list<long, cupy_pools::allocator<long>> ends({numbers.front(), numbers.back()}, source);
    call(look);
    return std::accumulate(numbers.begin(), numbers.end(), ends.front() + ends.back());
}

// Returns the text of the std::bad_alloc that `count` doubles cause, if any.
PyObject *use_scratch(PyObject *pool, cupy_pools_stream stream, size_t count, PyObject *look) {
    try {
        cupy_pools::scratch scratch(pool, stream);
        char *early = scratch.allocate(512);
        scratch.allocate<int>(256);
        call(look);
        scratch.deallocate(early, 512);
        scratch.allocate(512);
        scratch.allocate<double>(count);
        call(look);
    } catch (const std::bad_alloc &error) {
        return PyUnicode_FromString(error.what());
    }
    Py_RETURN_NONE;
}
}
