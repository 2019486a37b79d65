"""Under AddressSanitizer, a fork waits until the other threads are asleep.

Its allocator takes no care of forks, so a child hangs on any lock that a thread held then.
`Thread.join` returns while that thread is still handing its memory back.
"""

import contextlib
import os
import threading
from pathlib import Path

from polling import comes_true

PATIENCE = 0.5  # seconds; some tests fork beside busy threads on purpose


def another_thread_runs():
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state != "S" and int(task.name) != threading.get_native_id():
                return True
    return False


def wait_for_other_threads():
    comes_true(lambda: not another_thread_runs(), PATIENCE)


if "libasan" in os.environ.get("LD_PRELOAD", ""):
    os.register_at_fork(before=wait_for_other_threads)
