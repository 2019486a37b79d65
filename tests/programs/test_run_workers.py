"""Under `cupy-pools run`, a worker has the pool, the limit, and files of its own."""

import gzip
import json
import multiprocessing
import os
import socket
from pathlib import Path

import pytest
from platforms import IS_LINUX

JOB = Path(__file__).parents[1] / "support" / "worker_job.py"
RUN = ("-m", "cupy_pools", "run")
MIB = 1 << 20


def test_workers_are_held_to_the_limit_and_helpers_write_nothing(python, tmp_path):
    methods = multiprocessing.get_all_start_methods()
    flags = "--limit", "64MiB", "--report", "r.json", "--trace", "t.jsonl.gz"
    result = python(*RUN, *flags, JOB, "simulated", *methods)
    assert (result.returncode, result.stderr) == (0, "")
    answers = [line.split() for line in result.stdout.splitlines()]
    assert [answer[1:] for answer in answers] == [[str(64 * MIB), "refused"]] * len(methods)

    def peaks_and_requests(infix):
        pools = json.loads((tmp_path / f"r{infix}.json").read_text())["pools"]
        lines = gzip.decompress((tmp_path / f"t{infix}.jsonl.gz").read_bytes()).splitlines()
        sizes = [event["size"] for event in map(json.loads, lines) if "size" in event]
        return [pool["peak_live_bytes"] for pool in pools], sizes

    assert peaks_and_requests("") == ([], [])
    for mib, (pid, *_) in enumerate(answers, start=1):
        infix = f".{socket.gethostname()}-{pid}"
        assert peaks_and_requests(infix) == ([mib * MIB], [mib * MIB, 128 * MIB])
    assert len(os.listdir(tmp_path)) == 2 + 2 * len(methods)


SWEEP = """
import subprocess, sys
job = "import sys, cupy_pools as c; pool = c.HostMemoryPool(); pool.malloc(int(sys.argv[1]))"
for size, flags in ((512, []), (1024, []), (2048, ["--report", "own.json"])):
    command = [sys.executable, "-m", "cupy_pools", "run", *flags, "-c", job, str(size)]
    subprocess.run(command, check=True)
"""


@pytest.mark.no_cupy
@pytest.mark.parametrize("between", [0, 1])
def test_a_run_inside_a_run_leaves_that_ones_report_alone(python, tmp_path, between):
    relay = (
        "-c",
        "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])",
        *RUN,
    )
    result = python(*RUN, "--report", "r.json", *relay * between, "-c", SWEEP)
    assert (result.returncode, result.stderr) == (0, "")
    peaks = {
        path.name: [pool["peak_live_bytes"] for pool in json.loads(path.read_text())["pools"]]
        for path in tmp_path.glob("*.json")
    }
    assert (peaks.pop("r.json"), peaks.pop("own.json")) == ([], [2048])
    assert sorted(peaks.values()) == [[]] * between + [[512], [1024]]


def test_a_finalizer_may_be_the_first_to_use_a_public_name(python):
    code = """
import cupy, cupy_pools
class Late:
    def __del__(self, package=cupy_pools):
        print(package.record_stream.__name__)
late = Late()
"""
    result = python(*RUN, "--no-report", "-c", code)
    assert (result.stdout, result.stderr) == ("record_stream\n", "")


def test_a_program_without_the_package_does_not_load_its_other_features(python, tmp_path):
    (tmp_path / "resource.py").write_text("print('mistaken for the standard module')")
    result = python(*RUN, "--no-report", "-c", "import cupy")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


FORKS = """
import os, cupy_pools
inherited = cupy_pools.HostMemoryPool()
inherited.malloc(512)
for make_pool in (lambda: inherited, cupy_pools.HostMemoryPool):
    if (pid := os.fork()) == 0:
        pool = make_pool()
        pool.malloc(512)
        os._exit(0)
    os.wait()
print(pid)
"""


@pytest.mark.no_cupy
@pytest.mark.linux("forks")
def test_a_fork_reports_if_it_has_used_a_pool_of_its_own_and_never_to_stdout(python):
    result = python(*RUN, "--report", "stdout", "-c", FORKS, PYTHONWARNINGS="ignore")
    pid, *report = result.stdout.splitlines()
    assert [line for line in report if "report" in line] == ["cupy_pools report: host memory"]
    titles = {line for line in result.stderr.splitlines() if not line.startswith(" ")}
    assert titles == {f"cupy_pools report: host memory of worker {pid}"}


@pytest.mark.parametrize("files", [0, 8])
def test_a_program_may_close_and_reuse_the_traces_descriptor(python, tmp_path, files):
    code = f"""
import os
os.closerange(3, 100)
files = [open(f"data{{number}}", "wb", 0) for number in range({files})]
if not hasattr(os, "fork"):
    for file in files:
        file.write(b"child")
elif os.fork() == 0:
    for file in files:
        file.write(b"child")
    os._exit(0)
else:
    os.wait()
import cupy
from simulated import SimulatedGpu
pool = cupy.get_default_memory_pool()
pool._succeed([])  # CuPy's own pool needs a GPU
pool._driver = SimulatedGpu()
pool.malloc(1)
"""
    result = python("-m", "cupy_pools", "run", "--no-report", "--trace", "t.jsonl", "-c", code)
    assert result.returncode == 0, result.stderr
    assert [path.read_text() for path in tmp_path.glob("data*")] == ["child"] * files
    if IS_LINUX:
        assert result.stderr == ""
        assert '"alloc"' in (tmp_path / "t.jsonl").read_text()
    else:  # the waiting command keeps the lock, so the file cannot be opened again
        assert "is incomplete" in result.stderr
