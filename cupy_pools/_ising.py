"""The 2-D Ising model as ordinary array code, and Onsager's exact solution."""

import math
from types import ModuleType
from typing import Any, NamedTuple


class Observables(NamedTuple):
    """Thermal averages per spin."""

    energy: float
    magnetisation: float


def simulate(
    xp: ModuleType, side: int, temperature: float, sweeps: int, seed: int = 0
) -> Observables:
    """Run checkerboard Metropolis with NumPy or CuPy; measure after the first quarter."""
    random = xp.random.RandomState(seed)
    spins = xp.ones((side, side), dtype=xp.int8)
    black = (xp.arange(side)[:, None] + xp.arange(side)) % 2 == 0
    energies, magnetisations = [], []
    for sweep in range(sweeps):
        for colour in (black, ~black):
            cost = 2.0 * spins * _neighbours(xp, spins)
            flip = colour & (random.random_sample(spins.shape) < xp.exp(-cost / temperature))
            spins = xp.where(flip, -spins, spins)
        if sweep >= sweeps // 4:
            energies.append(-(spins * _neighbours(xp, spins)).mean() / 2)
            magnetisations.append(abs(spins.mean()))
    return Observables(float(xp.stack(energies).mean()), float(xp.stack(magnetisations).mean()))


def _neighbours(xp: ModuleType, spins: Any) -> Any:
    return sum(xp.roll(spins, step, axis) for step in (1, -1) for axis in (0, 1))


def onsager(temperature: float) -> Observables:
    """Return the exact values for an infinite lattice."""
    coupling = 2 / temperature
    modulus = 2 * math.sinh(coupling) / math.cosh(coupling) ** 2
    correction = 2 / math.pi * (2 * math.tanh(coupling) ** 2 - 1) * _elliptic_k(modulus)
    order = max(1 - math.sinh(coupling) ** -4, 0.0)
    return Observables(-(1 + correction) / math.tanh(coupling), order ** (1 / 8))


def _elliptic_k(modulus: float) -> float:
    arithmetic, geometric = 1.0, math.sqrt(1 - modulus**2)
    while not math.isclose(arithmetic, geometric, rel_tol=1e-15):
        arithmetic, geometric = (arithmetic + geometric) / 2, math.sqrt(arithmetic * geometric)
    return math.pi / (2 * arithmetic)
