from collections.abc import Callable
from typing import final

from cupy_pools._native.pool import DevicePool
from cupy_pools._native.request import Request

@final
class HostPool(DevicePool):
    def try_other_nodes(
        self, request: Request, serve: Callable[[DevicePool, Request], bool]
    ) -> bool: ...
