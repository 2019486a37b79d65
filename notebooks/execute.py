"""Run the notebooks and save them with their outputs. Needs nbclient and ipykernel."""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
CELL_FILE = re.compile(r"/\S*/ipykernel_\d+/\d+\.py")
SECONDS_PER_CELL = 120


def execute(path: Path) -> nbformat.NotebookNode:
    """Run it on this Python, in an empty folder, with nobody's IPython settings."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        kernels = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",  # needs no network
            ip=f"{folder}/kernel",
        )
        client = NotebookClient(
            notebook,
            kernels,
            timeout=SECONDS_PER_CELL,
            record_timing=False,
            coalesce_streams=True,
        )
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, "PYTHONPATH": search_path, "IPYTHONDIR": folder}
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if output.output_type == "stream":
                output.text = without_paths(output.text)
    return notebook


def without_paths(text: str) -> str:
    """Leaks and warnings name files, whose folders mean nothing on another machine."""
    text = CELL_FILE.sub("<cell>", text)
    for folder in sorted(map(os.path.abspath, sys.path), key=len, reverse=True):
        text = re.sub(rf"(?<!\S){re.escape(folder)}/", "", text)
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=HERE,
        help="where to save them (default: in place)",
    )
    folder, failures = parser.parse_args().folder, 0
    folder.mkdir(parents=True, exist_ok=True)
    for path in sorted(HERE.glob("*.ipynb")):
        start = time.monotonic()
        try:
            nbformat.write(execute(path), folder / path.name)
        except Exception as error:  # the others may still run
            failures += 1
            print(f"{path.name} failed, and was not saved: {error}", file=sys.stderr)
        else:
            print(f"{path.name}: {time.monotonic() - start:.1f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
