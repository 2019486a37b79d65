"""SIGTERM, SIGHUP, os._exit and SIGKILL: what is kept, and what stays the program's."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from polling import comes_true
from this_build import PYTHONPATH

pytestmark = pytest.mark.no_cupy

RUN = ["-m", "cupy_pools", "run", "--report", "r.json", "-c"]
TERM, HUP = signal.SIGTERM, signal.SIGHUP
PATIENCE = 120  # seconds; a program that should have ended sleeps for longer
PREAMBLE = "import ctypes, os, signal, sys, time\nready = lambda: os.write(1, b'ready\\n')\n"
ALLOCATE = """
import cupy_pools
pool = cupy_pools.HostMemoryPool()
cupy_pools.trace("t.jsonl.gz", pool=pool)
for _ in range(1000):
    pool.malloc(4096)
"""
NO_TIMER = "from cupy_pools._traces import recorder; recorder._LONGEST_DELAY = 1000\n"
# Unlike a sleep, it does not return when a signal has been handled.
STUCK = """
library, mutex = ctypes.{}(None), ctypes.create_string_buffer(64)
library.pthread_mutex_lock(mutex)
ready()
library.pthread_mutex_lock(mutex)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"PYTHONPATH": PYTHONPATH, "PYTHONUNBUFFERED": "", "OPENBLAS_NUM_THREADS": "1"}

    with contextlib.ExitStack() as stack:

        def start(code, *, ignored="", words=RUN):
            # The suite itself may run under nohup.
            env = ["env", "--default-signal=TERM,HUP", f"--ignore-signal={ignored or 'PIPE'}"]
            job = subprocess.Popen(
                [*env, sys.executable, *words, PREAMBLE + code],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
            )
            stack.enter_context(job)
            stack.callback(job.kill)
            return job

        yield start


def finish(job, *signals):
    if signals:
        assert job.stdout.readline() == b"ready\n", job.stderr.read()
    for number in signals:
        job.send_signal(number)
    output, errors = job.communicate(timeout=PATIENCE)
    assert errors == b""
    return job.returncode, output.decode()


def allocations():
    return [pool["allocations"] for pool in json.loads(Path("r.json").read_text())["pools"]]


def read_trace():
    """Return the events, and whether the gzip stream is finished."""
    header, body = zlib.decompressobj(31), zlib.decompressobj(31)
    assert b"cupy-pools-trace" in header.decompress(Path("t.jsonl.gz").read_bytes())
    lines = body.decompress(header.unused_data).split(b"\n")[:-1]
    return [json.loads(line) for line in lines], body.eof


@pytest.mark.parametrize(
    ("ending", "signals", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGTERM); os.write(1, b'went on')", [], -TERM),
        ("ready(); time.sleep(1000)", [HUP, HUP], -HUP),
        (STUCK.format("CDLL"), [TERM], -TERM),
        ("print('buffered'); os._exit(3)", [], 3),
    ],
    ids=["from itself", "twice", "stuck without the GIL", "os._exit"],
)
def test_the_report_and_the_whole_trace_are_kept(start, ending, signals, status):
    assert finish(start(NO_TIMER + ALLOCATE + ending), *signals) == (status, "")
    events, is_finished = read_trace()
    assert (allocations(), len(events), is_finished) == ([1000], 2000, True)


IN_A_WRITE = """
from cupy_pools._traces.file import TraceFile
write = TraceFile.write
def interrupted_write(*arguments, **options):
    TraceFile.write = write
    write(*arguments, **options)
    pool.malloc(4096)
    {}
pool._observers[0].flush()
TraceFile.write = interrupted_write
with cupy_pools.scope("last", pool=pool):
    pool._observers[0].flush()
    time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("os.kill(os.getpid(), signal.SIGTERM)", -TERM), ("os._exit(3)", 3)]
)
def test_an_end_in_the_middle_of_a_write_loses_nothing(start, ending, status):
    assert finish(start(NO_TIMER + ALLOCATE + IN_A_WRITE.format(ending))) == (status, "")
    events, is_finished = read_trace()
    assert (allocations(), len(events), is_finished) == ([1001], 2003, True)


def test_after_sigkill_an_idle_jobs_trace_is_complete(start):
    job = start(ALLOCATE + "ready(); time.sleep(1000)", words=["-c"])
    assert job.stdout.readline() == b"ready\n"
    comes_true(lambda: len(read_trace()[0]) >= 2000, PATIENCE)
    job.kill()
    assert finish(job) == (-signal.SIGKILL, "")
    events, is_finished = read_trace()
    assert (len(events), is_finished) == (2000, False)


PASS_IT_ON = """
import faulthandler
faulthandler.register(signal.SIGTERM, open(os.devnull, "w"), chain=True)
"""


@pytest.mark.parametrize("handler", ["", PASS_IT_ON], ids=["alone", "behind faulthandler"])
def test_a_process_that_is_stuck_with_the_gil_still_ends(start, handler):
    job = start(handler + STUCK.format("PyDLL"))
    assert job.stdout.readline() == b"ready\n"
    stat = Path(f"/proc/{job.pid}/stat")
    assert comes_true(lambda: stat.read_text().split()[2] != "R", PATIENCE)
    job.terminate()
    assert finish(job) == (-TERM, "")


SIGNAL_ITSELF = "\nos.kill(os.getpid(), signal.{})\nprint('went on')"
NATIVE_HANDLER = """
libc = ctypes.CDLL(None)
libc.signal(signal.SIGTERM, libc.getpid)
"""
AGAIN = "from cupy_pools._system.ending import at_end; at_end(bool)"


@pytest.mark.parametrize(
    ("code", "ignored"),
    [
        (
            "assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL\n"
            "signal.signal(signal.SIGTERM, lambda *_: None)\n"
            + AGAIN
            + SIGNAL_ITSELF.format("SIGTERM"),
            None,
        ),
        (NATIVE_HANDLER + AGAIN + SIGNAL_ITSELF.format("SIGTERM"), None),
        (SIGNAL_ITSELF.format("SIGHUP"), "HUP"),
    ],
    ids=["Python", "native", "nohup"],
)
def test_the_programs_own_handling_stays(start, code, ignored):
    assert finish(start(code, ignored=ignored)) == (0, "went on\n")
    assert allocations() == []


FORKS = """
import pickle
while len(os.listdir("/proc/self/task")) > 1:  # no thread stays, to make Python warn
    time.sleep(0.01)
assert pickle.loads(pickle.dumps(os._exit)) is os._exit
for fork in (os.fork, ctypes.PyDLL(None).fork):
    for end in (lambda: os._exit(3), lambda: os.kill(os.getpid(), signal.SIGTERM)):
        if fork() == 0:
            end()
        print(os.waitstatus_to_exitcode(os.wait()[1]), os.listdir(), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_forks_end_is_not_the_programs(start):
    assert finish(start(FORKS)) == (-TERM, "3 []\n-15 []\n" * 2)
    assert allocations() == []


LATE_FORK = """
from cupy_pools._system.ending import at_end
def fork():
    if os.fork() == 0:
        os.write(1, b"went on")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
at_end(fork)
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_fork_after_the_signal_does_not_outlive_the_program(start):
    assert finish(start(LATE_FORK, words=["-Wignore", "-c"])) == (-TERM, "-15\n")


def test_nothing_stays_changed_once_nothing_is_owed(start):
    code = """
from cupy_pools._system.ending import at_end
caught = lambda: [line for line in open("/proc/self/status") if "SigCgt" in line]
before = os._exit, int(caught()[0].split()[1], 16) & 0xFFFF
cancel = at_end(print)
cancel()
print(before == (os._exit, int(caught()[0].split()[1], 16) & 0xFFFF))
"""
    assert finish(start(code, words=["-c"])) == (0, "True\n")
