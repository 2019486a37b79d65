"""Warnings about reports and traces, which must never end the job."""

import contextlib
import sys
import warnings


def warn(message: str) -> None:
    """Warn without raising, even where warnings are errors."""
    try:
        warnings.warn(f"cupy_pools: {message}", RuntimeWarning, stacklevel=2)
    except Exception:
        with contextlib.suppress(OSError, ValueError):
            print(f"cupy_pools: {message}", file=sys.stderr)
