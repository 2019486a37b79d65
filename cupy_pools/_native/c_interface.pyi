from collections.abc import Callable

from cupy_pools._native.front import Front

def make_capsule(chooser: Callable[[object], Front]) -> object: ...
