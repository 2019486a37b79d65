"""How large the arena's pages are, and how it grows: numbers in, numbers out.

The driver's cost is per page, whatever its size, while a stitch wastes up to a page at each
end of a hole. So the more blocks a job has, the smaller its pages must be.
"""

from typing import NamedTuple

from cupy_pools._base.sizes import MIB, round_up

GRANULE = 2 * MIB
_LARGEST_PAGE = 256 * MIB
_USUAL_PAGES_PER_CARD = 1024
_FEWEST_PAGES_PER_CARD = 256  # since a job with few blocks may come to have many
_MOST_PAGES_PER_CARD = 2048  # filling the card must stay quick
_PAGES_PER_BLOCK = 16  # of the block that the arena grows for
_PAGES_PER_LIVE_BLOCK = 32  # of the card; with 16, random lifetimes no longer fit in 1.03x

# Pages that a program flushes again and again are not worth making small.
_COARSENING_PER_CARD = 8  # for each card's worth that it has flushed lately
_MOST_COARSENING = 8
_HALF_LIFE_OF_FLUSHES = 4096  # allocations

_SKIPPED_DIVISOR = 64  # a block may waste this share of its size, to have pages to itself
_LARGEST_GROUPED = 4 * GRANULE  # such blocks would waste too much of their first and last page
_LARGEST_GROUP = 16 * GRANULE
_GROUP_DIVISOR = 64  # of what the pool holds
_GROUP_CHOICES = 8  # of sizes, among which one leaves little beside equal blocks

_LARGEST_HOST_PAGE = 32 * MIB  # unless a step would have too many
_HEADROOM_DIVISOR = 128  # of the card, which overflow leaves for small arrays and libraries
_LARGEST_HEADROOM = 512 * MIB


class Step(NamedTuple):
    """One growth of the arena. The block starts at `offset` from the new pages."""

    nbytes: int
    offset: int = 0


class Flushes:
    """How many bytes of the arena the program has flushed lately."""

    def __init__(self) -> None:
        self._nbytes = 0.0
        self._at = 0

    def lately(self, allocations: int) -> float:
        return float(self._nbytes * 0.5 ** ((allocations - self._at) / _HALF_LIFE_OF_FLUSHES))

    def note(self, nbytes: int, allocations: int) -> None:
        self._nbytes, self._at = self.lately(allocations) + nbytes, allocations


def usual_page(capacity: int) -> int:
    return _as_page(capacity // _USUAL_PAGES_PER_CARD)


def few_pages(capacity: int) -> int:
    """Return the size below which blocks are kept together, at the ends of holes."""
    return 2 * usual_page(capacity)


def page_for(size: int, capacity: int, live_blocks: int, flushed: float) -> int:
    """Return the size of the pages with which the arena grows for a block."""
    pages_per_card = max(_PAGES_PER_LIVE_BLOCK * live_blocks, _FEWEST_PAGES_PER_CARD)
    page = min(size // _PAGES_PER_BLOCK, capacity // pages_per_card)
    page = max(page, capacity // _MOST_PAGES_PER_CARD)
    if size <= capacity // _FEWEST_PAGES_PER_CARD:  # a stitch can take its hole whole
        page = round_up(size, GRANULE)
    coarsening = min(1 + _COARSENING_PER_CARD * flushed / max(capacity, 1), _MOST_COARSENING)
    return _as_page(int(page * coarsening))


def host_page_for(shortfall: int, step: int) -> int:
    page = min(_as_page(shortfall // _PAGES_PER_BLOCK), _LARGEST_HOST_PAGE)
    return max(page, step // _MOST_PAGES_PER_CARD)


def headroom_beside_overflow(capacity: int) -> int:
    return min(capacity // _HEADROOM_DIVISOR // GRANULE * GRANULE, _LARGEST_HEADROOM)


def step_for(size: int, free_at_top: int, in_whole_pages: int, reserved: int) -> Step:
    group = min(reserved // _GROUP_DIVISOR // GRANULE * GRANULE, _LARGEST_GROUP)
    if size < _LARGEST_GROUPED and group >= 2 * size:
        choices = range(group, group + _GROUP_CHOICES * GRANULE, GRANULE)
        group = min(choices, key=lambda nbytes: nbytes % size / nbytes)
        return Step(group, group - size)  # at the top, so that no larger block takes the rest
    shared = free_at_top - in_whole_pages  # with the block below
    skips = shared < GRANULE and shared * _SKIPPED_DIVISOR <= size
    reused = in_whole_pages if skips else free_at_top
    return Step(round_up(max(size - reused, 1), GRANULE), -reused)


def step_after_refusal(nbytes: int, granule: int) -> int:
    """Return a smaller step, or 0. There are few in all, since each can cost many pages."""
    return nbytes // 2 // granule * granule


def is_shared_at_end(size: int, step: Step) -> bool:
    """Whether the next block, if it is like this one, will start in this one's last page."""
    return (step.nbytes - step.offset - size) * _SKIPPED_DIVISOR > size


def page_sizes(nbytes: int, page: int, granule: int, ends_short: bool = False) -> list[int]:
    """With `ends_short` the last page is the smallest, for two blocks will share it."""
    page = round_up(page, granule)
    full, rest = divmod(round_up(nbytes, granule) - granule * ends_short, page)
    return [size for size in (*[page] * full, rest, granule * ends_short) if size]


def _as_page(nbytes: int) -> int:
    return min(max(nbytes // GRANULE * GRANULE, GRANULE), _LARGEST_PAGE)
