"""Seeded jobs of eight shapes that make pools run out of memory while memory is free.

Each generator takes a seed and a rough live peak in bytes. The seed varies counts, ratios
and rounding as well as order, so a shape is a family of jobs. An event is
`("alloc", id, size, stream)` or `("free", id)`; stream 0 is the default one.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable

Event = tuple[str, int, int, int] | tuple[str, int]
MIB = 1 << 20


class Job:
    """Collects events with sizes in any unit, to be scaled at the end."""

    def __init__(self) -> None:
        self._events: list[tuple] = []
        self._ids = itertools.count()

    def alloc(self, size: float, stream: int = 0) -> int:
        block = next(self._ids)
        self._events.append(("alloc", block, size, stream))
        return block

    def free(self, *blocks: int) -> None:
        self._events += [("free", block) for block in blocks]

    def scaled(self, peak: int, unit: int) -> list[Event]:
        factor = peak / live_peak(self._events) / unit
        return [
            (*event[:2], math.ceil(event[2] * factor) * unit, event[3])
            if event[0] == "alloc"
            else event
            for event in self._events
        ]


def live_peak(events: Iterable[Event]) -> int:
    sizes, live, peak = {}, 0, 0
    for event in events:
        if event[0] == "alloc":
            sizes[event[1]] = event[2]
            live += event[2]
            peak = max(peak, live)
        else:
            live -= sizes.pop(event[1])
    return peak


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def growing_temporaries(job: Job, rng: random.Random) -> None:
    steps, total_growth = rng.randint(8, 60), rng.uniform(2, 20)
    share, results_grow = log_uniform(rng, 0.02, 0.9), rng.random() < 0.5
    for step in range(steps):
        size = 1 + (total_growth - 1) * step / (steps - 1)
        job.free(job.alloc(size))
        job.alloc(share * (size if results_grow else 1))


def every_second_dropped(job: Job, rng: random.Random) -> None:
    arrays = [job.alloc(1) for _ in range(2 * rng.randint(8, 200))]
    job.free(*arrays[::2])
    job.alloc(len(arrays) / 2 * rng.uniform(0.6, 1.5))


def streams_take_turns(job: Job, rng: random.Random) -> None:
    result = rng.choice([0, 0.001, 0.01])
    for _ in range(rng.randint(2, 5)):
        for stream in range(1, 9):
            job.free(job.alloc(1, stream))
            if result:
                job.alloc(result, stream)


def random_lifetimes(job: Job, rng: random.Random) -> None:
    count, spread = rng.randint(15, 120), rng.choice([8, 64, 512, 4096])
    live: list[int] = []
    for _ in range(rng.randint(500, 1400)):
        live.append(job.alloc(log_uniform(rng, 1, spread)))
        if len(live) > count:
            job.free(live.pop(rng.randrange(len(live))))


def stage_runs_again(job: Job, rng: random.Random) -> None:
    result = rng.uniform(0.05, 0.5)
    job.alloc(result)
    for _ in range(rng.randint(2, 8)):
        job.free(job.alloc(1))
        for _ in range(rng.randint(1, 2)):
            job.alloc(result)
    job.free(job.alloc(1))


def multigrid(job: Job, rng: random.Random) -> None:
    coarsening = rng.choice([4, 8, 16, 16.7])
    sizes, fields = [1, 1 / coarsening, 1 / coarsening**2], rng.randint(8, 24)
    levels_overlap = rng.random() < 0.5
    for _ in range(rng.randint(8, 20)):
        live: list[int] = []
        for size in rng.sample(sizes, 3):
            live += [job.alloc(size) for _ in range(fields)]
            if not levels_overlap or rng.random() < 0.3:
                rng.shuffle(live)
                job.free(*live[rng.random() < 0.3 :])
                live = []
        rng.shuffle(live)
        job.free(*live[rng.randint(0, 2) :])


def drifting_buffers(job: Job, rng: random.Random) -> None:
    drift, together = rng.choice([0.01, 0.05, 0.1]), rng.random() < 0.5
    sizes = [rng.uniform(1, 6) for _ in range(20)]
    live = [job.alloc(size) for size in sizes]
    for _ in range(rng.randint(30, 70)):
        if together:
            job.free(*live)
        for index in range(20):
            sizes[index] *= 1 + rng.uniform(-drift, drift)
            if not together:
                job.free(live[index])
            live[index] = job.alloc(sizes[index])


def calm_then_whole_card(job: Job, rng: random.Random) -> None:
    largest, width = rng.uniform(0.02, 0.15), rng.randint(2, 6)
    sizes = [largest * log_uniform(rng, 0.1, 1) for _ in range(rng.choice([3, 8, 500]))]
    survivors = 0.0
    for _ in range(rng.randint(10, 60)):
        job.free(*[job.alloc(rng.choice(sizes)) for _ in range(width)])
        size = rng.choice(sizes) * log_uniform(rng, 0.02, 1)
        if survivors + size < 0.3:
            survivors += size
            job.alloc(size)
    pieces = rng.choice([1, 2, 8])
    for _ in range(pieces):
        job.alloc((1 - survivors) / pieces)


def _generator(
    shape: Callable[[Job, random.Random], None],
) -> Callable[[int, int], list[Event]]:
    def generate(seed: int, peak: int) -> list[Event]:
        job, rng = Job(), random.Random(f"{shape.__name__} {seed}")
        shape(job, rng)
        return job.scaled(peak, rng.choice([512, MIB]))

    return generate


SHAPES = {
    shape.__name__.replace("_", " "): _generator(shape)
    for shape in (
        growing_temporaries,
        every_second_dropped,
        streams_take_turns,
        random_lifetimes,
        stage_runs_again,
        multigrid,
        drifting_buffers,
        calm_then_whole_card,
    )
}
