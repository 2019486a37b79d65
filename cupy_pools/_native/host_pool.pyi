from typing import final

from cupy_pools._native.pool import DevicePool

@final
class HostPool(DevicePool): ...
