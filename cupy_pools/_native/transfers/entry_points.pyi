from typing import Any

def connect(array: Any, get: Any, set: Any, least: int) -> None: ...
def use(chosen: object) -> None: ...
def array(
    obj: Any,
    dtype: Any = None,
    copy: Any = True,
    order: Any = "K",
    subok: Any = False,
    ndmin: Any = 0,
    blocking: Any = False,
) -> Any: ...
def get(
    self: Any, stream: Any = None, order: Any = "C", out: Any = None, blocking: Any = True
) -> Any: ...
def set(self: Any, arr: Any, stream: Any = None) -> None: ...
