from collections.abc import Sequence
from typing import final

from cupy_pools._native.transfers.copy_threads import CopyThreads

@final
class Link:
    def __new__(cls, functions: Sequence[int]) -> Link: ...
    def move(
        self,
        threads: CopyThreads,
        helpers: int,
        is_upload: bool,
        host: int,
        device: int,
        nbytes: int,
        staging: int,
        room: int,
        stream: int,
        may_wait: bool,
        stays_cached: bool = False,
    ) -> tuple[int, int]: ...
