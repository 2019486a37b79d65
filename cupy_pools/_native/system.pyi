from typing import final

@final
class Mapping:
    ptr: int
    size: int
    def __new__(cls, size: int) -> Mapping: ...
