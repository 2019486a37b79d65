from libc.stdint cimport uint32_t, uintptr_t

from .nodes cimport Arena, Bins, Block, Engine


# A free block in `bins` of `size` to `ceiling` bytes, dropped before epoch `before`.
cdef struct Search:
    Bins* bins
    size_t size
    size_t ceiling
    uint32_t before


cdef int bin_of(size_t size) noexcept
cdef Block* find(Engine* engine, Search* search) noexcept
cdef Block* find_overlooked(Engine* engine, Search* search) noexcept
cdef void carve(Engine* engine, Block* block, size_t size, Arena* taker) noexcept
cdef void give_back(Engine* engine, Block* block) noexcept
cdef Block* add_segment(
    Engine* engine, Arena* arena, uintptr_t address, size_t size, int tier
) noexcept
cdef void remove_segment(Engine* engine, Block* first) noexcept
cdef void transfer(Engine* engine, Arena* source, Arena* heir, uint32_t before) noexcept
cdef size_t largest_free(Arena* arena) noexcept


cdef inline void reassign(Block* taken, Arena* heir) noexcept:
    taken.arena.taken -= 1
    taken.arena = heir
    heir.taken += 1
