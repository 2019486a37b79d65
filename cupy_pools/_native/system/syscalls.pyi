# Windows has only PAGE_SIZE, is_resident and Mapping, which takes no `fd` there.

from collections.abc import Collection
from typing import final

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE: int
MADV_FREE: int
MADV_HUGEPAGE: int
MADV_NOHUGEPAGE: int
MPOL_DEFAULT: int
MPOL_PREFERRED: int
MPOL_BIND: int
MPOL_INTERLEAVE: int

@final
class Mapping:
    ptr: int
    size: int
    page_size: int
    is_lazy: bool
    def __new__(
        cls, size: int, *, fd: int | None = None, alignment: int = 0, huge_page_size: int = 0
    ) -> Mapping: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def close(self) -> None: ...
    def leak(self) -> None: ...
    def populate(self, offset: int, length: int) -> None: ...

def madvise(address: int, size: int, advice: int) -> None: ...
def is_resident(address: int) -> bool: ...
def mbind(address: int, size: int, mode: int, nodes: Collection[int]) -> None: ...
def set_mempolicy(mode: int, nodes: Collection[int]) -> None: ...
def get_mempolicy() -> tuple[int, list[int]]: ...
def allowed_nodes() -> list[int]: ...
def move_pages(
    pages: NDArray[np.uintp], targets: NDArray[np.intc] | None, status: NDArray[np.intc]
) -> None: ...
