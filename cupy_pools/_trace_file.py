"""The file that a trace is written to. Once it is open, nothing about it raises."""

import contextlib
import fcntl
import io
import os
import stat

from cupy_pools._files import PathLike, expand_home
from cupy_pools._warn import warn


class TraceFile:
    def __init__(self, file: PathLike) -> None:
        self.path = expand_home(file).absolute()
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._raw = io.FileIO(descriptor, "w")
        try:
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                self._claim()
                self._raw.truncate()
        except BaseException:
            self._raw.close()
            raise
        # Its writes are single steps, so Ctrl-C can neither repeat nor tear a line.
        self._buffer = io.BufferedWriter(self._raw, 1 << 16)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._raw, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            reason = "another trace is being written to this file"
            raise BlockingIOError(error.errno, reason, str(self.path)) from None
        except OSError:
            pass  # some cluster file systems have no locks

    @property
    def closed(self) -> bool:
        return self._raw.closed

    def write(self, line: str, *, flush: bool = False) -> None:
        if self._raw.closed:
            return
        try:
            self._buffer.write(line.encode())
            if flush:
                self._buffer.flush()
        except OSError as error:
            self.abandon()
            self._give_up(error)

    def close(self) -> None:
        self.write("", flush=True)
        try:
            self._raw.close()
        except OSError as error:  # a network file system may report a full disk only now
            self._give_up(error)

    def abandon(self) -> None:
        """Close, and drop what is buffered."""
        with contextlib.suppress(OSError):
            self._raw.close()

    def _give_up(self, error: OSError) -> None:
        warn(f"the trace {str(self.path)!r} is incomplete: {error.strerror}. The job goes on")
