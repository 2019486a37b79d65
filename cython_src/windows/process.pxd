# What the other folders need of the process. It has no module: every call compiles in place.

from cpython.mem cimport PyMem_Free
from libc.stddef cimport wchar_t

from .win32 cimport DWORD, HANDLE, CloseHandle, GetLastError

cdef extern from *:
    """
    #define call_in_forks(function) ((void)(function), 0)
    #define call_in_python_forks(function) 0
    #define sleep_a_millisecond() Sleep(1)
    /* The driver is installed there, and a file of that name elsewhere is not it. */
    #define open_cuda_driver() \\
        ((void *)LoadLibraryExW(L"nvcuda.dll", NULL, LOAD_LIBRARY_SEARCH_SYSTEM32))
    #define is_cuda_driver_loaded() (GetModuleHandleW(L"nvcuda.dll") != NULL)
    #define find_symbol(library, name) ((void *)GetProcAddress((HMODULE)(library), name))
    """
    int process_id "GetCurrentProcessId"() noexcept nogil
    int call_in_forks(void (*function)() noexcept nogil) noexcept nogil
    int call_in_python_forks(function)
    void sleep_a_millisecond() noexcept nogil
    void yield_processor "SwitchToThread"() noexcept nogil
    void* open_cuda_driver() noexcept nogil
    bint is_cuda_driver_loaded() noexcept nogil
    void* find_symbol(void* library, const char* name) noexcept nogil

    const DWORD FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_TYPE_DISK, GENERIC_READ, OPEN_EXISTING
    const DWORD FILE_END
    const HANDLE INVALID_HANDLE_VALUE
    HANDLE CreateFileW(const wchar_t*, DWORD access, DWORD share, void*, DWORD, DWORD, HANDLE)
    DWORD GetFileType(HANDLE)
    DWORD GetFileSize(HANDLE, DWORD* high)
    DWORD SetFilePointer(HANDLE, long distance, long* high, DWORD origin)
    bint ReadFile(HANDLE, void* text, DWORD most, DWORD* length, void* overlapped)
    wchar_t* PyUnicode_AsWideCharString(str text, Py_ssize_t* length) except NULL


cdef inline str loader_error():
    cdef DWORD code = GetLastError()
    return f"nvcuda.dll gave Windows error {code}"


cdef inline str with_slashes(str path):
    return path.replace("\\", "/")


cdef inline size_t read_script(str path, char* text, size_t most) except? 0:
    """Return its length, or 0 if it is longer, unreadable or no plain file. Keeps the GIL.

    A launcher ends in a zip file with the script, uncompressed, so its last bytes are read.
    """
    cdef bint is_launcher = path.lower().endswith(".exe\\__main__.py")
    cdef Py_ssize_t name_length
    cdef wchar_t* name = PyUnicode_AsWideCharString(
        path.rpartition("\\")[0] if is_launcher else path, &name_length
    )
    cdef DWORD high = 0, length = 0
    cdef HANDLE file = CreateFileW(
        name, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE, NULL, OPEN_EXISTING, 0, NULL
    )
    PyMem_Free(name)
    if file == INVALID_HANDLE_VALUE:
        return 0
    if GetFileType(file) == FILE_TYPE_DISK:
        if is_launcher:
            SetFilePointer(file, -<long>most, NULL, FILE_END)
        if is_launcher or GetFileSize(file, &high) <= most and not high:
            ReadFile(file, text, <DWORD>most, &length, NULL)
    CloseHandle(file)
    return max(text[:length].rfind(b"PK\x01\x02"), 0) if is_launcher else length
