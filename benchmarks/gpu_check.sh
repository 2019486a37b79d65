#!/usr/bin/env bash
# Builds without a network, then runs the tests and benchmarks on this machine's GPU.
# Needs CuPy, Cython, scikit-build-core, pytest and Hypothesis in the current Python.
# Numba compiles no kernel under NumPy 2.5, so its tests need an older one.
# Usage: benchmarks/gpu_check.sh [STEP...]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install -q --no-index --no-build-isolation --no-deps --target "$site" \
  --config-settings build-dir=build/gpu_check . || exit
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

pytest() { "$python" -m pytest -q --tb=short "$@"; }
step_simulated() { pytest --ignore tests/gpu; }
# Most of their time goes into compiling kernels, so these tests share the card.
workers=$("$python" -c 'import xdist; print("-n 6")' 2>/dev/null)
step_gpu() { pytest tests/gpu -m "not stress and not whole_card" $workers --durations=3; }
step_per_thread() { CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1 step_gpu; }
step_gpu_malloc() { PYTEST_ADDOPTS="--backing malloc" step_gpu; }
step_gpu_vmm() { PYTEST_ADDOPTS="--backing vmm" step_gpu; }
# These are among the tests of `gpu`. Here they are listed one by one.
step_debug() { pytest tests/gpu/test_real_debug.py -vv; }
# Not among the default steps. Tests of exact addresses, byte counts or waits fail in debug
# mode, so this one fails only on a finding or a crash, or if nothing has passed.
step_gpu_debug() {
  PYTEST_ADDOPTS="--debug-pools" step_gpu 2>&1 | tee "$site/debug.log"
  ! grep -qE "was written, in a block of|Fatal Python error|crashed while" "$site/debug.log" &&
    grep -q " passed" "$site/debug.log"
}
on_each_backing() {
  local backing status=0
  for backing in auto malloc vmm; do pytest "$@" --backing $backing || status=1; done
  return $status
}
# These check the card's free memory, so nothing may run beside them.
step_whole_card() { on_each_backing tests/gpu -m whole_card; }
step_stress() { on_each_backing tests/gpu -m stress -s; }
# Not among the default steps. It tries on an NVIDIA GPU the driver that AMD's extends, which
# needs CuPy alone. Tests of the parts that it lacks are skipped.
step_runtime_only() (
  export _CUPY_POOLS_RUNTIME_ONLY=1
  status=0
  step_gpu || status=1
  pytest tests/gpu -m "whole_card or stress" -s || status=1
  exit $status
)
# Not among the default steps: CUPY_SOURCE names CuPy's unpacked source distribution.
step_cupy_suite() { "$python" tests/cupy_suite/compare.py "${CUPY_SOURCE:?}" ${CUPY_SUITE_ARGS:-}; }
step_cupy_suite_debug() { CUPY_SUITE_ARGS="--backings debug" step_cupy_suite; }
step_demo() { "$python" -m cupy_pools demo; }
step_engine() { "$python" benchmarks/engine.py; }
step_allocators() { "$python" benchmarks/allocators.py; }
step_host_memory() { "$python" benchmarks/host_memory.py; }
step_transfers() { "$python" benchmarks/transfers.py; }
step_sites() { "$python" benchmarks/sites.py; }
step_fit() { "$python" benchmarks/fit.py; }
step_arena() { "$python" benchmarks/arena.py; }
step_lattice() { "$python" benchmarks/lattice.py --warm-up && "$python" benchmarks/lattice.py; }
# Not among the default steps: these need the packages that benchmarks/real_jobs.py names.
step_programs() { "$python" benchmarks/programs.py ${PROGRAMS_ARGS:-}; }
step_programs_debug() { PROGRAMS_ARGS="--pools debug --rooms 3 8" step_programs; }
step_adaptors() { "$python" benchmarks/adaptors.py; }
# Numba's own tests of memory, arrays and IPC must end alike with and without the pool.
numba_outcomes() {
  NUMBA_CUDA_MEMORY_MANAGER=$1 CUPY_POOLS_REPORT=0 "$python" -m unittest \
    numba.cuda.tests.cudadrv.test_{cuda_memory,cuda_ndarray,cuda_array_slicing,host_alloc} \
    numba.cuda.tests.cudapy.test_{array,cuda_array_interface,ipc} 2>&1 |
    grep -oE '^((FAIL|ERROR): .*|Ran [0-9]+ tests)'
}
step_numba_suite() {
  numba_outcomes default | tee "$site/numbas_own"
  # That test leaves out its handle's offset: see docs/interop.md.
  numba_outcomes cupy_pools.numba | grep -v "^FAIL: test_ipc_handle " >"$site/on_the_pool"
  grep -q "^Ran [0-9][0-9]" "$site/numbas_own" && diff "$site/numbas_own" "$site/on_the_pool"
}
step_overflow() { "$python" benchmarks/programs.py --overflow ${PROGRAMS_ARGS:-}; }

[ $# -gt 0 ] || set -- simulated gpu per_thread gpu_malloc gpu_vmm whole_card stress demo \
  engine allocators sites host_memory transfers fit arena lattice
status=0
summary=
for step in "$@"; do
  echo "== $step"
  start=$SECONDS
  if "step_$step"; then result=ok; else result=FAILED status=1; fi
  summary+=$(printf '%-12s %-7s %4d s' "$step" "$result" $((SECONDS - start)))$'\n'
done
printf '\n%s' "$summary"
exit $status
