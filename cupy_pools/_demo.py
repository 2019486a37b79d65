"""`cupy-pools demo`: a lattice simulation on the pool, checked against the exact answer."""

import contextlib
from types import ModuleType

import numpy as np

from cupy_pools import _ising
from cupy_pools._device_pool import import_cupy
from cupy_pools._exit_report import choose_destination, deliver
from cupy_pools._host_pool import HostMemoryPool, numpy_allocator
from cupy_pools._install import current_report, install
from cupy_pools._options import options_from_environment
from cupy_pools._pool import Pool
from cupy_pools._trace import Trace

TEMPERATURE = 2.0  # ordered, and far enough from the critical 2.269 to settle quickly
SWEEPS = 400
GPU_SIDE = 1024
CPU_SIDE = 256
TOLERANCE = 0.005  # several times the statistical error on the smaller lattice


def why_no_gpu() -> str | None:
    try:
        cupy = import_cupy()
    except ImportError as error:
        return "CuPy is not installed" if error.name == "cupy" else "CuPy does not load"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no device"
    except RuntimeError as error:
        return str(error).split(":")[0]


def run_demo(recording: Trace | None = None) -> int:
    destination = choose_destination(True)
    obstacle = why_no_gpu()
    with contextlib.ExitStack() as stack:
        xp: ModuleType
        pool: Pool | None
        if obstacle is None:
            xp, side = import_cupy(), GPU_SIDE
            pool = stack.enter_context(install(report=False)).device
            name = xp.cuda.runtime.getDeviceProperties(xp.cuda.Device().id)["name"].decode()
            print(f"Running on {name} with CuPy.")
        else:
            xp, side = np, CPU_SIDE
            options = options_from_environment()
            options.pop("protect_graphs", None)
            pool = stack.enter_context(numpy_allocator(HostMemoryPool(**options)))
            print(f"No GPU ({obstacle}): running the same code on NumPy and a host pool.")
        if recording is not None:
            recording._watch(pool)
        print(f"2-D Ising model, {side} x {side} spins, T = {TEMPERATURE}, {SWEEPS} sweeps\n")
        agrees = _compare(_ising.simulate(xp, side, TEMPERATURE, SWEEPS))
        deliver(current_report(), destination)
    return 0 if agrees else 1


def _compare(measured: _ising.Observables) -> bool:
    exact = _ising.onsager(TEMPERATURE)
    print(f"{'per spin':<16}{'measured':>10}{'Onsager':>10}")
    for name, ours, theirs in zip(measured._fields, measured, exact, strict=True):
        print(f"{name:<16}{ours:>10.5f}{theirs:>10.5f}")
    agrees = all(abs(a - b) <= TOLERANCE for a, b in zip(measured, exact, strict=True))
    print(f"\nThey {'agree' if agrees else 'DO NOT agree'} within {TOLERANCE}.\n")
    return agrees
