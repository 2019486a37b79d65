"""What a pool has seen that forbids it to wait for the device unasked."""


cdef class ReleaseGuard:
    """Whether a pool may release memory that nobody asked it to. Its devices share one.

    Releasing waits for the whole device. That can deadlock a program whose streams, GPUs or
    ranks wait for each other, and MPI keeps released buffers mapped in their receivers.

    Attributes:
        has_streams: It has seen a second stream, so an unasked wait must be rare.
        is_crowded: It has seen a launcher, a second device or a capture, or could miss a
            capture, so nothing unasked may wait.
        companion: That of the device pool beside a pinned one, which sees more streams.
    """

    def may_release(self):
        return self.may_wait_rarely() and not self.has_streams

    def may_wait_rarely(self):
        if self.companion is not None:
            self.has_streams |= self.companion.has_streams
            self.is_crowded |= self.companion.is_crowded
        return not self.is_crowded
