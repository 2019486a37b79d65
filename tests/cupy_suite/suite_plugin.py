"""The pytest plugin behind compare.py: installs the pools, and notes each test's outcome."""

import json
import os
import random
import time
from pathlib import Path

import pytest

SETTINGS = json.loads(os.environ["CUPY_SUITE_SETTINGS"])
outcomes = {}


def pytest_configure():
    random.seed(0)  # CuPy shuffles its combinations of dtypes while it is collected
    if SETTINGS["with_pools"]:
        import cupy

        import cupy_pools

        cupy_pools.install(report=False)
        # The tests of hooks, DLPack and the pool's own methods make a pool of their own.
        cupy.cuda.MemoryPool = cupy.cuda.memory.MemoryPool = cupy_pools.MemoryPool


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if time.time() > SETTINGS["deadline"]:
        pytest.skip("out of time")


def pytest_collectreport(report):
    if report.failed:
        outcomes[report.nodeid] = ["failed", report.longreprtext]


def pytest_runtest_logreport(report):
    text = report.longreprtext if not report.passed else ""
    if outcomes.get(report.nodeid, ["passed"])[0] == "passed" or report.failed:
        is_late = report.skipped and "out of time" in text
        outcomes[report.nodeid] = ["not run" if is_late else report.outcome, text]


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        Path(SETTINGS["outcomes"]).write_text(json.dumps(outcomes))
    if SETTINGS["with_pools"]:
        from cupy_pools._pool import living_pools

        for pool in living_pools():
            pool.check()
