"""What takes the place of CuPy's three functions. Compiled, since a small copy takes 5 µs.

Each shows a large array to the `Transfers` in use, which may decline it with NotImplemented.
"""

cimport cython

from ..support.numpy_api cimport _import_array, bytes_of_array

_import_array()

cdef size_t least_bytes = 0
cdef object transfers = None
cdef object cupys_array, cupys_get, cupys_set


def connect(array, get, set, size_t least):
    global cupys_array, cupys_get, cupys_set, least_bytes
    cupys_array, cupys_get, cupys_set, least_bytes = array, get, set, least


def use(chosen):
    """With None, whoever has kept one of these functions gets CuPy's behaviour."""
    global transfers
    transfers = chosen


@cython.binding(True)
def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, blocking=False):
    if bytes_of_array(obj) >= least_bytes and transfers is not None:
        result = transfers.array(obj, dtype, copy, order, subok, ndmin, blocking)
        if result is not NotImplemented:
            return result
    return cupys_array(obj, dtype, copy, order, subok, ndmin, blocking)


@cython.binding(True)
def get(self, stream=None, order="C", out=None, blocking=True):
    if getattr(self, "nbytes", 0) >= least_bytes and transfers is not None:
        result = transfers.get(self, stream, order, out, blocking)
        if result is not NotImplemented:
            return result
    return cupys_get(self, stream, order, out, blocking)


@cython.binding(True)
def set(self, arr, stream=None):
    if bytes_of_array(arr) >= least_bytes and transfers is not None:
        if transfers.set(self, arr, stream) is not NotImplemented:
            return None
    return cupys_set(self, arr, stream)
