"""The pytest plugin behind compare.py: installs the pools, and notes each test's outcome."""

import faulthandler
import json
import os
import random
import re
import time
from pathlib import Path

import pytest

import cupy_pools
from cupy_pools._pools.base import living_pools

SETTINGS = json.loads(os.environ["CUPY_SUITE_SETTINGS"])
IS_DEBUG = SETTINGS["backing"] == "debug"
SECONDS_A_TEST = 40
UNCAPTURED_STDERR = pytest.StashKey[int]()
outcomes = {}


class PoolOnBacking(cupy_pools.MemoryPool):
    def __init__(self, allocator=None):
        backing = "auto" if allocator or IS_DEBUG else SETTINGS["backing"]
        super().__init__(allocator, backing=backing, debug=IS_DEBUG)


def pytest_configure(config):
    config.stash[UNCAPTURED_STDERR] = os.dup(2)
    random.seed(0)  # CuPy shuffles its combinations of dtypes while it is collected
    if SETTINGS["backing"]:
        pinned = cupy_pools.PinnedMemoryPool(debug=IS_DEBUG)
        cupy_pools.install(PoolOnBacking(), pinned, report=False)


@pytest.fixture(autouse=True)
def our_pool_for_tests_that_make_their_own(request, monkeypatch):
    # Not throughout: CuPy's compiled modules need the real class when they are imported.
    if SETTINGS["backing"] and re.search("memory|dlpack", request.module.__name__):
        for module in ("cupy.cuda", "cupy.cuda.memory"):
            monkeypatch.setattr(f"{module}.MemoryPool", PoolOnBacking)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > SETTINGS["deadline"]:
        pytest.skip("out of time")
    # A test that hangs shows where, even without the GIL, and xdist replaces its worker.
    stderr = item.config.stash[UNCAPTURED_STDERR]
    faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=stderr)


def pytest_runtest_teardown():
    for pool in living_pools():
        pool.check()


def pytest_runtest_logfinish():
    faulthandler.cancel_dump_traceback_later()


def pytest_collectreport(report):
    if report.failed:
        outcomes[report.nodeid] = ["failed", report.longreprtext]


def pytest_runtest_logreport(report):
    text = report.longreprtext if not report.passed else ""
    if outcomes.get(report.nodeid, ["passed"])[0] == "passed" or report.failed:
        is_late = report.skipped and "out of time" in text
        # Such a test fails for some dtypes, and CuPy's sample of them differs in each process.
        outcome = "expected to fail" if hasattr(report, "wasxfail") else report.outcome
        outcomes[report.nodeid] = ["not run" if is_late else outcome, text]


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        Path(SETTINGS["outcomes"]).write_text(json.dumps(outcomes))
