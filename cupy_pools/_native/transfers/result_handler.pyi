from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

def has_own_allocator() -> bool: ...
def empty_at(
    address: int,
    size: int,
    give_back: Callable[[], object],
    shape: tuple[int, ...],
    dtype: Any,
    order: str,
) -> NDArray[Any]: ...
