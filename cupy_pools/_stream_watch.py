"""Wraps two methods of CuPy's `Stream`, so that its idle memory can be reused safely."""

import contextlib
import functools
import sys
from typing import Any

from cupy_pools._native.streams import Streams


def watch_streams(stream_type: Any, streams: Streams) -> None:
    """Tell `streams` just before a stream is destroyed or starts to capture.

    These are the last moments at which a stream can be asked about its work, and CUDA
    has no callback for them. Safety does not depend on this: without it, a capture and
    a recycled handle cannot have the stream's idle memory until a barrier. So an error
    here is dropped, and the user's own call reports any fault of the device.
    """
    destroy, begin_capture = stream_type.__del__, stream_type.begin_capture
    # Bound now, because module globals are cleared while streams still die at exit.
    is_finalizing, suppress = sys.is_finalizing, contextlib.suppress

    @functools.wraps(destroy)
    def watched_destroy(stream: Any) -> None:
        try:
            if not is_finalizing():
                with suppress(Exception):
                    streams.before_destroy(stream)
        finally:
            destroy(stream)

    @functools.wraps(begin_capture)
    def watched_begin_capture(stream: Any, *args: Any, **kwargs: Any) -> Any:
        was_idle = False
        with suppress(Exception):
            was_idle = streams.before_capture(stream)
        result = begin_capture(stream, *args, **kwargs)
        with suppress(Exception):
            streams.capture_began(stream, was_idle)
        return result

    stream_type.__del__ = watched_destroy
    stream_type.begin_capture = watched_begin_capture
