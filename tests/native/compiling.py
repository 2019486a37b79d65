"""Builds shared libraries against the package's headers."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import cupy_pools

HERE = Path(__file__).parent
STRICT = ("-fPIC", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")


def build(compiler, target, *arguments, headers=None):
    if shutil.which(compiler) is None:
        pytest.skip(f"needs {compiler}")
    folders = (headers or cupy_pools.get_include(), sysconfig.get_path("include"))
    result = subprocess.run(
        [compiler, "-shared", *(f"-I{path}" for path in folders), *arguments, "-o", target],
        cwd=HERE,
        env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return target


def build_probe(folder, headers=None):
    sources = ("-std=c99", "-pthread", "probe.c", "per_thread.c")
    path = build("cc", folder / "probe.so", *STRICT, *sources, headers=headers)
    spec = importlib.util.spec_from_file_location("probe", path)
    return importlib.util.module_from_spec(spec)
