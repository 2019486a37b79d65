# What the other folders need of the process. It has no module: every call compiles in place.

from libc.stdio cimport FILE, fclose, fopen, fread
from posix.stat cimport S_ISREG, stat, struct_stat

cdef extern from *:
    """
    #include <dlfcn.h>
    #include <pthread.h>
    #include <sched.h>
    #include <unistd.h>

    #define call_in_forks(function) pthread_atfork(NULL, NULL, function)
    #define sleep_a_millisecond() usleep(1000)
    #define open_cuda_driver() dlopen("libcuda.so.1", RTLD_NOW)
    #define is_cuda_driver_loaded() (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL)
    #define loader_error() PyUnicode_DecodeFSDefault(dlerror())
    #define with_slashes(path) Py_NewRef(path)
    """
    int process_id "getpid"() noexcept nogil
    int call_in_forks(void (*function)() noexcept nogil) noexcept nogil  # 0, or an error
    void sleep_a_millisecond() noexcept nogil
    void yield_processor "sched_yield"() noexcept nogil
    void* open_cuda_driver() noexcept nogil
    bint is_cuda_driver_loaded() noexcept nogil
    void* find_symbol "dlsym"(void* library, const char* name) noexcept nogil
    str loader_error()
    str with_slashes(str path)
    bytes PyUnicode_EncodeFSDefault(str path)


cdef inline size_t read_script(str path, char* text, size_t most) except? 0:
    """Return its length, or 0 if it is longer, unreadable or no plain file. Keeps the GIL."""
    cdef bytes name = PyUnicode_EncodeFSDefault(path)
    cdef struct_stat status
    if stat(name, &status) or not S_ISREG(status.st_mode) or <size_t>status.st_size > most:
        return 0
    cdef FILE* file = fopen(name, "re")
    if file == NULL:
        return 0
    cdef size_t length = fread(text, 1, most, file)
    fclose(file)
    return length


cdef inline int call_in_python_forks(function) except -1:
    import os
    os.register_at_fork(after_in_child=function)
    return 0
