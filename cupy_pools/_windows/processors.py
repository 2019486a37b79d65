"""The processors of a thread. New threads do not inherit them, so Windows places those."""

import contextlib
from collections.abc import Collection

from cupy_pools._native.system import win_nodes


def allowed() -> frozenset[int]:
    mask = win_nodes.thread_processors()[1]
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def of_node(node: int) -> frozenset[int]:
    return frozenset()


def shared_cache_bytes() -> int:
    return 0


def granted() -> int:
    return len(allowed())


def running_on(cpus: Collection[int]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
