from collections.abc import Callable
from typing import final

from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.heap.request import Request

@final
class HostCore(DeviceCore):
    fit_capacity: Callable[[DeviceCore, int, int], int]
    plan_remap: Callable[[DeviceCore, int, int, int], int]
    serve: Callable[[DeviceCore, Request], bool]
    def is_for_staging(self, request: Request) -> bool: ...
    def try_other_nodes(
        self, request: Request, serve: Callable[[DeviceCore, Request], bool]
    ) -> bool: ...
