"""PyTorch and Numba on their own allocators, on this pool and on RMM's. It needs a GPU.

    python benchmarks/adaptors.py

An allocator is chosen once in a process, so each figure has processes of its own. All start
side by side, and then take turns. Exits with 1 if training on the pool gives other losses than
on PyTorch's allocator.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import timeit

from trials import print_table

OWN, OURS, RMM = "its own", "this pool", "RMM's pool"
ROUNDS = 5
STEPS = 100
COPIES = {"training_step": 3}  # processes differ by about as much as the allocators do


def start_rmm():
    import rmm

    rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 30)


def start_torch(allocator):
    import torch

    if allocator == OURS:
        import cupy_pools.torch

        cupy_pools.torch.install()
    elif allocator == RMM:
        from rmm.allocators.torch import rmm_torch_allocator

        start_rmm()
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    return torch


def seconds_each(call):
    return min(timeit.repeat(call, number=5000, repeat=5)) / 5000


def empty_tensor(allocator):
    torch = start_torch(allocator)
    while True:
        yield {"seconds": seconds_each(lambda: torch.empty(1024, device="cuda"))}


def numba_memory(allocator):
    from numba import cuda

    if allocator == OURS:
        import cupy_pools.numba

        cupy_pools.numba.install()
    elif allocator == RMM:
        from rmm.allocators.numba import RMMNumbaManager

        start_rmm()
        cuda.set_memory_manager(RMMNumbaManager)
    context = cuda.current_context()
    while True:
        yield {"seconds": seconds_each(lambda: context.memalloc(4096))}


def training_step(allocator):
    """CuPy makes each batch on a second stream, and PyTorch trains a perceptron on it."""
    torch = start_torch(allocator)
    import cupy

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    random, side = cupy.random.default_rng(0), cupy.cuda.Stream(non_blocking=True)

    def step():
        with side:
            raw = random.standard_normal((2048, 1024), cupy.float32)
            batch = torch.from_dlpack(cupy.tanh(raw - raw.mean(0)))
            side.synchronize()
        loss = (model(batch) - batch[:, :8].sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    while True:
        start = time.perf_counter()
        losses = [step() for _ in range(STEPS)]
        yield {"seconds": (time.perf_counter() - start) / STEPS, "losses": losses}


CASES = {case.__name__: case for case in (empty_tensor, numba_memory, training_step)}


def serve(case, allocator):
    """Answer with a round that only warms up, and then with one for each line of input."""
    for result in CASES[case](allocator):
        print(json.dumps(result), flush=True)
        if not sys.stdin.readline():
            return


def start_worker(case, allocator):
    variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CUPY_POOLS_REPORT": "0"}
    command = [sys.executable, __file__, case, allocator]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def take_turn(worker):
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main():
    allocators = [OWN, OURS, *([RMM] if importlib.util.find_spec("rmm") else [])]
    rows, same_losses = [["", *allocators]], True
    with contextlib.ExitStack() as stack:
        workers = {
            case: [
                [stack.enter_context(start_worker(case, one)) for one in allocators]
                for _ in range(COPIES.get(case, 1))
            ]
            for case in CASES
        }
        for rivals in itertools.chain(*workers.values()):
            for worker in rivals:
                worker.stdout.readline()
        for case, copies in workers.items():
            rounds = [list(map(take_turn, rivals)) for rivals in copies * ROUNDS]
            same_losses &= all(row[0].get("losses") == row[1].get("losses") for row in rounds)
            columns = zip(*rounds, strict=True)
            times = [statistics.median(one["seconds"] for one in column) for column in columns]
            rows.append(
                [case, *(f"{one * 1e6:.2f} µs, {one / times[0]:.2f}x" for one in times)]
            )
    print_table(rows)
    print("The losses are the same." if same_losses else "The losses DIFFER.")
    return not same_losses


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(*sys.argv[1:])
    else:
        sys.exit(main())
