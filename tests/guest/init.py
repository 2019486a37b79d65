"""The guest's first process: run each check in a child of its own, and power off."""

import ctypes
import json
import os
import sys
import termios
import time
import traceback
import warnings

POWER_OFF = 0x4321FEDC


def mount(kind, folder, options=""):
    os.makedirs(folder, exist_ok=True)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"none", folder.encode(), kind.encode(), ctypes.c_ulong(0), options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {folder}")


def run(check):
    """Return what went wrong, which may be a signal: SIGBUS and OOM kills are the point."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            warnings.simplefilter("error")
            check()
        except BaseException as error:
            story = traceback.TracebackException.from_exception(error, capture_locals=True)
            os.write(writing, "".join(story.format()).encode()[-6000:])
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, errors="replace") as pipe:
        failure = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return failure or (f"ended with status {status}" if status else "")


def main():
    mount("proc", "/proc")
    mount("sysfs", "/sys")
    mount("cgroup2", "/sys/fs/cgroup")
    mount("devtmpfs", "/dev")
    mount("tmpfs", "/dev/shm", "size=64m")
    import checks

    for name, check in vars(checks).items():
        if name.startswith("check_"):
            checks.reset()
            start, failure = time.monotonic(), run(check)
            seconds = round(time.monotonic() - start, 1)
            print("\nRESULT", json.dumps([name, failure, seconds]), flush=True)


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This mounts file systems and powers off: it is for the test guest only.")
    try:
        main()
    except BaseException:
        traceback.print_exc()
    termios.tcdrain(1)
    ctypes.CDLL(None).reboot(POWER_OFF)
