from typing import Any

from cupy_pools._native.pool import DevicePool

def read_counters(pool: DevicePool) -> dict[str, Any]: ...
