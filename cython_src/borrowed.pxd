# For the hot path: looks into a container that is never None, without counting references.

cdef extern from "Python.h":
    Py_ssize_t list_length "PyList_GET_SIZE"(void* items)
    Py_ssize_t dict_length "PyDict_GET_SIZE"(void* items)
    void* list_item "PyList_GET_ITEM"(void* items, Py_ssize_t index)
