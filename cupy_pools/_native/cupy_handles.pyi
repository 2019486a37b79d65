from typing import Any, final

from cupy_pools._native.cupy_front import HandleFactory

@final
class FastHandles(HandleFactory): ...

def read_fields(pointer: Any) -> tuple[int, int, int, int, int, int]: ...
