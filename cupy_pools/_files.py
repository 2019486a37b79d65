"""The files that users name for reports and traces. Each rank of a job has its own."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from cupy_pools._launcher import launch, process_name
from cupy_pools._warn import warn

PathLike = str | os.PathLike[str]

_FOLDERS_OF_STREAMS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


def expand_home(file: PathLike) -> Path:
    """Unlike `Path.expanduser`, leave a name such as ~draft.txt as it is, as shells do."""
    return Path(os.path.expanduser(file))


def own_path(file: PathLike, rank: str | None = None) -> Path:
    """Return the file that this rank writes where every rank is given `file`."""
    rank = rank or _rank_name()
    text = os.fspath(file)
    if "{rank}" in text:
        return Path(text.replace("{rank}", rank))
    path = Path(text)
    is_stream = Path(os.path.abspath(path)).parent in _FOLDERS_OF_STREAMS
    if rank == "0" or is_stream or os.path.isdir(expand_home(path)):
        return path  # a folder is refused by whoever writes, on every rank alike
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def _rank_name() -> str:
    job = launch()
    if job is None:
        return "0"
    if job.rank is None:
        warn(f"{job.variable}={job.text!r} is not a rank: files are named by host and process")
        return process_name()
    return str(job.rank)


def write_document(
    file: TextIO | PathLike | None, as_json: Callable[[], str], as_text: Callable[[], str]
) -> None:
    if isinstance(file, str | os.PathLike):
        path = expand_home(own_path(file))
        text = as_json() if path.suffix.lower() == ".json" else as_text()
        path.write_text(text, encoding="utf-8")
    elif file is not None and not hasattr(file, "write"):
        raise TypeError(f"file={file!r} is not a path, an open text file or None")
    else:
        print(as_text(), end="", file=sys.stderr if file is None else file, flush=True)
