"""A pion correlator from Wilson quarks on a 4-D lattice, in ordinary CuPy or NumPy.

    cupy-pools run benchmarks/wilson.py --lattice 48 24 24 24

The set-up draws random SU(3) links. The solve is conjugate gradient on the normal equations,
in double precision, from a noise source on one time slice. The measurement gives the true
residual, the plaquette and the correlator. Nothing here knows which allocator is in use.

A field is a matrix at each site, with the axes (row, column, t, z, y, x): colour by colour
for a link, colour by spin for a quark. `xp` is the module, `cupy` or `numpy`.
"""

import argparse
import importlib
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

Field = Any
Lattice = tuple[int, ...]
Monitor = Callable[[int, float], object]

MASS = 1.0
DISORDER = 0.5
TOLERANCE = 1e-8
MAX_ITERATIONS = 1000

_PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
# In the chiral basis each gamma matrix is [[0, B], [B^H, 0]]. The order is t, z, y, x.
GAMMA_BLOCKS = [np.eye(2, dtype=complex), *(-1j * _PAULI[::-1])]


def everywhere(xp: ModuleType, matrix: np.ndarray) -> Field:
    """Return a field that broadcasts one matrix to all sites."""
    return xp.asarray(np.array(matrix, complex, order="C").reshape(*matrix.shape, 1, 1, 1, 1))


def multiply(left: Field, right: Field) -> Field:
    """Return the matrix product at each site."""
    product = left[:, 0, None] * right[None, 0]
    for k in range(1, left.shape[1]):
        product += left[:, k, None] * right[None, k]
    return product


def adjoint(field: Field) -> Field:
    return field.conj().swapaxes(0, 1)


def shift(xp: ModuleType, field: Field, mu: int, step: int) -> Field:
    """Return the field whose value at x is the given one's at x + step * mu."""
    return xp.roll(field, -step, axis=2 + mu)


def norm2(xp: ModuleType, field: Field) -> float:
    return complex(xp.vdot(field, field)).real


def random_su3(xp: ModuleType, rng: Any, lattice: Lattice, disorder: float) -> Field:
    """Return the unit matrix plus Gaussian noise, brought back to SU(3) by Gram-Schmidt."""

    def noisy_row(index: int) -> Field:
        row = disorder * rng.standard_normal((3, *lattice, 2)).view(complex).reshape(
            3, *lattice
        )
        row[index] += 1.0
        return row

    def dot(a: Field, b: Field) -> Field:
        return a[0].conj() * b[0] + a[1].conj() * b[1] + a[2].conj() * b[2]

    u, v = noisy_row(0), noisy_row(1)
    u = u / xp.sqrt(dot(u, u))
    v = v - u * dot(u, v)
    v = v / xp.sqrt(dot(v, v))
    w = xp.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]).conj()
    return xp.stack([u, v, w])


class WilsonDirac:
    """D q(x) = (4 + m) q(x) - 1/2 of the sum over mu of

    (1 - gamma_mu) U_mu(x) q(x + mu) + (1 + gamma_mu) U_mu(x - mu)^H q(x - mu).
    """

    def __init__(self, xp: ModuleType, links: Field, mass: float) -> None:
        self.xp, self.links, self.mass = xp, links, mass
        # 1 +- gamma is W W^H with W of two columns, so only half a spinor has to hop.
        self._project, self._expand = {}, {}
        for (mu, block), sign in itertools.product(enumerate(GAMMA_BLOCKS), (1, -1)):
            w = np.vstack([np.eye(2), sign * block.conj().T])
            self._project[mu, sign] = everywhere(xp, w.conj())
            self._expand[mu, sign] = everywhere(xp, w.T / 2)

    def __call__(self, quark: Field, *, dagger: bool = False) -> Field:
        sign = -1 if dagger else 1
        result = (4.0 + self.mass) * quark
        for mu in range(4):
            link = self.links[mu]
            half = multiply(quark, self._project[mu, -sign])
            half = multiply(link, shift(self.xp, half, mu, 1))
            result -= multiply(half, self._expand[mu, -sign])
            half = multiply(quark, self._project[mu, sign])
            half = shift(self.xp, multiply(adjoint(link), half), mu, -1)
            result -= multiply(half, self._expand[mu, sign])
        return result


def set_up(
    xp: ModuleType, lattice: Lattice, mass: float = MASS, seed: int = 0
) -> tuple[WilsonDirac, Field]:
    """Return the operator on random links, and a Z2 x Z2 noise source at t = 0."""
    rng = xp.random.default_rng(seed)
    links = xp.stack([random_su3(xp, rng, lattice, DISORDER) for _ in range(4)])
    links[0, :, :, -1] *= -1.0  # quarks are antiperiodic in time
    phases = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) / math.sqrt(2)
    source = xp.zeros((3, 4, *lattice), complex)
    source[:, :, 0] = xp.asarray(
        np.random.default_rng(seed).choice(phases, (3, 4, *lattice[1:]))
    )
    return WilsonDirac(xp, links, mass), source


def solve(
    dirac: WilsonDirac,
    source: Field,
    max_iterations: int = MAX_ITERATIONS,
    monitor: Monitor | None = None,
) -> tuple[Field, int]:
    """Solve D^H D q = D^H source. Return q and the number of iterations."""
    xp = dirac.xp
    solution = xp.zeros_like(source)
    residual = source.copy()
    direction = dirac(residual, dagger=True)
    source_norm2, gradient_norm2 = norm2(xp, source), norm2(xp, direction)
    for iteration in range(1, max_iterations + 1):
        image = dirac(direction)
        step = gradient_norm2 / norm2(xp, image)
        solution += step * direction
        residual -= step * image
        relative = math.sqrt(norm2(xp, residual) / source_norm2)
        if monitor is not None:
            monitor(iteration, relative)
        if relative < TOLERANCE / 2:  # the true residual differs by rounding errors
            return solution, iteration
        gradient = dirac(residual, dagger=True)
        previous, gradient_norm2 = gradient_norm2, norm2(xp, gradient)
        direction = gradient + (gradient_norm2 / previous) * direction
    return solution, max_iterations


def plaquette(xp: ModuleType, links: Field) -> float:
    """Return the mean of Re tr(U_mu U_nu U_mu^H U_nu^H) / 3 around every unit square."""
    total = 0.0
    for mu, nu in itertools.combinations(range(4), 2):
        one_way = multiply(links[mu], shift(xp, links[nu], mu, 1))
        other_way = multiply(links[nu], shift(xp, links[mu], nu, 1))
        total += complex(xp.vdot(other_way, one_way)).real
    return total / (6 * 3 * math.prod(links.shape[3:]))


def pion_correlator(solution: Field) -> list[float]:
    """Return the one-end estimate at zero momentum, for each time slice."""
    sums = (solution.conj() * solution).sum(axis=(0, 1, 3, 4, 5))
    return [value.real / math.prod(solution.shape[3:]) for value in sums.tolist()]


@dataclass(frozen=True)
class Result:
    iterations: int
    residual: float
    plaquette: float
    correlator: list[float]

    @property
    def converged(self) -> bool:
        return self.residual < TOLERANCE


def measure(dirac: WilsonDirac, source: Field, solution: Field, iterations: int) -> Result:
    xp = dirac.xp
    residual = math.sqrt(norm2(xp, source - dirac(solution)) / norm2(xp, source))
    return Result(iterations, residual, plaquette(xp, dirac.links), pion_correlator(solution))


def run(
    xp: ModuleType,
    lattice: Lattice,
    mass: float = MASS,
    seed: int = 0,
    max_iterations: int = MAX_ITERATIONS,
    monitor: Monitor | None = None,
) -> Result:
    dirac, source = set_up(xp, lattice, mass, seed)
    solution, iterations = solve(dirac, source, max_iterations, monitor)
    return measure(dirac, source, solution, iterations)


def extent(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 2 or more")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--lattice", type=extent, nargs=4, default=(16, 8, 8, 8), metavar=tuple("TZYX")
    )
    parser.add_argument("--mass", type=float, default=MASS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--numpy", action="store_true", help="run on the CPU")
    options = parser.parse_args(argv)
    xp = importlib.import_module("numpy" if options.numpy else "cupy")
    result = run(xp, tuple(options.lattice), options.mass, options.seed)
    print(f"plaquette {result.plaquette:.6f}")
    print(f"true residual {result.residual:.2e} after {result.iterations} iterations")
    if not result.converged:
        print(f"the solve did not reach a residual of {TOLERANCE:g}", file=sys.stderr)
        return 1
    for t, value in enumerate(result.correlator):
        print(f"C({t}) = {value:.6e}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
