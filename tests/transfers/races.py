"""Seeded round trips through the copier, which `make sanitize-threads` runs."""

import ctypes
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from cupy_pools._native.transfers.copy_threads import CopyThreads
from cupy_pools._native.transfers.staged_copy import Link

MIB = 1 << 20
NAMES = [
    "copy",
    "copy",
    "create_event",
    "record_event",
    "query_event",
    "await_event",
    "destroy_event",
]

driver = ctypes.CDLL(sys.argv[1])
driver.new_stream.restype = ctypes.c_void_p
link = Link([ctypes.cast(driver[name], ctypes.c_void_p).value for name in NAMES])
current = [CopyThreads()]


def round_trips(seed):
    chance = random.Random(seed)
    stream = driver.new_stream(seed * 1000)  # the longer delays send helpers to sleep
    for _ in range(15):
        nbytes, room = chance.randrange(1, 6 * MIB), chance.choice([1, 2, 5]) * MIB
        values = chance.randbytes(nbytes)
        source, ring = map(ctypes.create_string_buffer, (values, room))
        device, result = map(ctypes.create_string_buffer, (nbytes, nbytes))
        if chance.random() < 0.2:
            current[0] = CopyThreads()
        current[0].start(chance.randrange(5))
        for is_upload, host in (True, source), (False, result):
            done = 0
            while done < nbytes:
                ends = (ctypes.addressof(end) + done for end in (host, device))
                what = is_upload, *ends, nbytes - done, ctypes.addressof(ring), room, stream
                may_wait, stays_cached = chance.choices([False, True], k=2)
                status, more = link.move(current[0], 4, *what, may_wait, stays_cached)
                assert status == 0
                ctypes.memset(ctypes.addressof(source) + done, 0, more)
                driver.synchronize(ctypes.c_void_p(stream))
                done += more
        assert result.raw == values


if __name__ == "__main__":
    assert hasattr(ctypes.CDLL(None), "__tsan_init"), "ThreadSanitizer is not loaded"
    round_trips(0)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(round_trips, range(3)))
    print("No race was found.")
