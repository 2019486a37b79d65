# A walk over a pool's lists creates objects, and a collection could run a finalizer whose
# free changes the list under it.

cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()


cdef inline bint pause_collector() noexcept:
    """Return what `resume_collector` takes."""
    return PyGC_Disable()


cdef inline void resume_collector(bint was_enabled) noexcept:
    if was_enabled:
        PyGC_Enable()
