"""An allocation that missed the cache, as the Python slow path sees it."""

cimport cython


@cython.final
cdef class Request:
    cdef bint served_by(self, Block* block) noexcept:
        self.block = block
        self.steps = self.heap.engine.steps
        return block != NULL

    @property
    def keeps_remainder(self):
        """Whether a graph would hold all of a new segment, not just the block."""
        return self.lane.graph is not None and not self.heap.source_is_idle

    def take(self):
        return self.served_by(self.heap.take(self.lane, self.size))

    def take_from_tier(self, int tier):
        return self.served_by(self.heap.take_from_tier(self.lane, self.size, tier))

    def grow(self, size_t size, int tier):
        """Add a segment, and take a block before any other thread can."""
        if not self.heap.grow(self.lane, size, tier):
            return False
        self.grew = True
        return self.take()
