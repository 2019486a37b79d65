from libc.stdint cimport uint32_t, uintptr_t

from .nodes cimport Arena, Bins, Block, Engine


# A free block in `bins` of at most `ceiling` bytes, dropped before epoch `before`, with
# `size` bytes from an address that has no bit of `mask`.
cdef struct Search:
    Bins* bins
    size_t size
    size_t ceiling
    size_t mask
    uint32_t before
    bint splits  # whether the rest of a SINGLE segment becomes free, rather than slack


cdef int bin_of(size_t size) noexcept
cdef Block* find(Engine* engine, Search* search) noexcept
cdef Block* find_overlooked(Engine* engine, Search* search) noexcept
cdef Block* carve(Engine* engine, Block* block, Search* search, Arena* taker) noexcept
cdef Block* carve_best(Engine* engine, Search* search, Arena* taker) noexcept
cdef void give_back(Engine* engine, Block* block) noexcept
cdef Block* add_segment(
    Engine* engine, Arena* arena, uintptr_t address, size_t size, int tier
) noexcept
cdef void free_slack(Engine* engine, Block* slack) noexcept
cdef Block* sever(Engine* engine, Block* block, uintptr_t address) noexcept
cdef void remove_segment(Engine* engine, Block* first) noexcept
cdef void transfer(Engine* engine, Arena* source, Arena* heir, uint32_t before) noexcept
cdef size_t largest_free(Arena* arena) noexcept


cdef inline void reassign(Block* taken, Arena* heir) noexcept:
    taken.arena.taken -= 1
    taken.arena = heir
    heir.taken += 1
