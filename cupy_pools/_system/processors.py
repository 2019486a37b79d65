"""Which processors a thread may use."""

import sys

if sys.platform == "win32":
    from cupy_pools._windows import processors
else:
    from cupy_pools._linux import processors

__all__ = ["processors"]
