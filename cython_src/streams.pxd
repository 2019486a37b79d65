cimport cython
from libc.stdint cimport uint32_t, uint64_t


cdef enum StreamKind:
    LEGACY
    PER_THREAD
    OWNED  # lives exactly as long as CuPy's object
    EXTERNAL


@cython.final
cdef class StreamState:
    cdef StreamKind kind
    cdef int device
    cdef object handle
    cdef void* wrapper  # CuPy's object, borrowed; NULL once it is gone
    cdef object wrapper_ref
    cdef object held  # CuPy's object, while an event is owed on it
    cdef uint64_t owner  # the thread's id (PER_THREAD) or the object's (OWNED)
    cdef object stream_id  # EXTERNAL only
    cdef bint unverified
    cdef bint destroyed
    cdef object last_work  # an event behind the last stream that had this handle
    cdef bint in_capture  # whether it is on `Streams.capturing`
    cdef uint64_t capture_thread
    cdef uint32_t capture_epoch
    cdef object quiet_capture  # the id of a capture that began on the idle stream

    cdef int bind(self, stream) except -1


@cython.final
cdef class ThreadState:
    cdef uint64_t id
    cdef object hooks
    cdef bint has_context
    cdef StreamState recent
    cdef dict default_streams


@cython.final
cdef class Streams:
    cdef readonly object driver
    cdef uint32_t epoch
    cdef list capturing
    cdef set graph_holders
    cdef int device_count
    cdef unsigned int forks_at_start
    cdef StreamState only_stream
    cdef dict legacy_streams
    cdef dict by_handle
    cdef object local
    cdef ThreadState recent_thread
    cdef object ask_device
    cdef object ask_stream
    cdef object ask_capturing

    cpdef bint inherited(self) noexcept
    cdef ThreadState thread(self)
    cpdef int device(self) except -1
    cdef int ensure_context(self, ThreadState thread) except -1
    cdef StreamState current(self, ThreadState thread, int device)
    cdef StreamState identify(self, ThreadState thread, stream, int device)
    cdef StreamState identify_given(self, stream)
    cdef StreamState identify_handle(self, stream, handle, int device)
    cdef StreamState verify(self, StreamState state)
    cdef int is_capturing(self, StreamState state) except -1
    cdef int note_capture(self, ThreadState thread, StreamState state) except -1
    cdef list open_captures(self, int device)
    cdef bint can_record(self, StreamState state) except -1
    cdef record(self, StreamState state)
    cdef record_on_handle(self, StreamState state)
    cdef relax(self)
    cdef int restore(self, mode) except -1
