"""Runs CuPy's own tests with and without our pools, and lists those that end differently.

Needs a GPU, pytest-xdist, and the unpacked source distribution of the CuPy that is installed.
Compiling kernels takes most of the time, so this uses CuPy's seeded sampling: every test
function runs, with a fifteenth of its parameters and dtypes. Tests that are marked slow, or
need several GPUs, are left out. Exits with 1 if a difference is not in known_differences.txt.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
BACKINGS = ("auto", "malloc", "vmm")
MARKS = "not slow and not multi_gpu"
NAMES = "not (test_callback and legacy)"  # each builds a module against a static cuFFT
PARTS = [
    "cuda_tests/memory_hooks_tests",
    *(
        f"cuda_tests/test_{name}.py"
        for name in ("graph", "memory", "memory_hook", "pinned_memory", "stream", "texture")
    ),
    *(f"{name}_tests" for name in ("core", "creation", "manipulation", "sorting", "fft")),
    "linalg_tests",
    "test_init.py::TestMemoryPool",
]


def run_suite(source, backing, seconds, workers):
    """Return each test's outcome, and the text of its failure. None is CuPy's own pool."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Path(folder, "outcomes.json")
        settings = {
            "backing": backing,
            "deadline": time.time() + seconds,
            "outcomes": str(outcomes),
        }
        search_path = [str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {
            "CUPY_SUITE_SETTINGS": json.dumps(settings),
            "CUPY_TEST_RANDOM_SUBSAMPLE": "1",
            "_CUPY_TEST_SUBSAMPLE_SEED": "0",
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(search_path),
        }
        command = [sys.executable, "-m", "pytest", "-p", "suite_plugin", "-m", MARKS]
        command += ["-n", str(workers), "--maxschedchunk", "8", "--tb=short", "-qq"]
        command += ["--no-summary", "--disable-warnings", "-k", NAMES]
        command += [f"cupy_tests/{part}" for part in PARTS]
        # From tests/, or the unbuilt sources would hide the CuPy that is installed.
        done = subprocess.run(command, cwd=source / "tests", env=os.environ | variables)
        if done.returncode not in (0, 1) or not outcomes.exists():
            sys.exit(f"pytest ended with status {done.returncode}")
        return json.loads(outcomes.read_text())


def differences(ours, theirs):
    """Return the tests that both runs reached, or that only one had, with unlike outcomes."""
    pairs = {
        test: tuple(run.get(test, ["absent"])[0] for run in (ours, theirs))
        for test in sorted(ours.keys() | theirs.keys())
    }
    return {test: pair for test, pair in pairs.items() if len({*pair} - {"not run"}) == 2}


def is_known(test, backing):
    lines = (HERE / "known_differences.txt").read_text().splitlines()
    if backing == "debug":
        lines.append("::test_reuse_between_thread$")  # the dropped block is in the quarantine
    return any(re.search(line, test) for line in lines if line and not line.startswith("#"))


def report(backing, ours, theirs):
    """Print the differences, and return whether all are known."""
    found = differences(ours, theirs)
    new = [test for test in found if not is_known(test, backing)]
    for test, (outcome, text) in ours.items():
        if outcome == "failed" and test in new:
            print(f"\n{test}\n{text[-1500:]}")
    alike = [test for test in ours if ours[test][0] == "failed" and test not in found]
    by_file = collections.Counter(test.partition("::")[0] for test in alike)
    print(f"\nfailed on both: {dict(by_file)}")
    for name, run in ((f"with backing={backing!r}", ours), ("with CuPy's pool", theirs)):
        print(f"{name}: {dict(collections.Counter(outcome for outcome, _ in run.values()))}")
    for test, (with_ours, with_theirs) in found.items():
        print(f"{'NEW' if test in new else 'known'}: {test}: {with_ours}, not {with_theirs}")
    return not new


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="CuPy's unpacked source distribution")
    parser.add_argument("--seconds", type=float, default=3600, help="for each run")
    parser.add_argument("--backings", nargs="+", choices=[*BACKINGS, "debug"], default=BACKINGS)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if not (options.source / "tests" / "cupy_tests").is_dir():
        parser.error(f"{options.source} has no tests/cupy_tests")
    theirs = run_suite(options.source, None, options.seconds, options.workers)
    verdicts = [
        report(name, run_suite(options.source, name, options.seconds, options.workers), theirs)
        for name in options.backings
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
