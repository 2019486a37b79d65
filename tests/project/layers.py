"""Check that imports follow the order of the layers, and that no modules form a circle.

    python tests/project/layers.py [CHECKOUT]

It reads the sources and runs none, so it needs no build. Every import counts: in a function,
for typing alone, in Cython and in a stub. A .pyx, its .pxd and its stub are one module.
"""

import ast
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PACKAGE = "cupy_pools"


def native(*folders: str) -> set[str]:
    return {f"_native.{folder}" for folder in folders}


# Each table gives, for a folder, the other folders that it may import.
_HEAP_AND_ABOVE = native("blocks", "system", "support", "driver", "heap")
NATIVE_LAYERS: dict[str, set[str]] = {
    "_native.blocks": set(),
    "_native.system": set(),
    "_native.support": set(),
    "_native.driver": native("system", "support"),
    "_native.transfers": native("system", "support"),
    "_native.heap": native("blocks", "support", "driver"),
    "_native.arena": _HEAP_AND_ABOVE,
    "_native.usage": _HEAP_AND_ABOVE,
    "_native.core": _HEAP_AND_ABOVE | native("usage"),
    "_native.adaptors": _HEAP_AND_ABOVE | native("arena", "usage", "core"),
}

# Only `_system` may import `_linux` and `_windows`.
_SYSTEM = {"_base", "_portable", "_system"}
_DRIVER_AND_ABOVE = {*_SYSTEM, "_driver", *NATIVE_LAYERS}
_POOLS_AND_ABOVE = _DRIVER_AND_ABOVE | {"_backings", "_debug", "_pools"}
_FEATURES = {"_scopes", "_reports", "_traces", "_sharing", "_transfers"}
_FEATURES_AND_ABOVE = _POOLS_AND_ABOVE | _FEATURES
_ALL_ABOVE = _FEATURES_AND_ABOVE | {"_simulator", "_install", "_plot", "_c_interface"}
PYTHON_LAYERS: dict[str, set[str]] = {
    "_base": set(),
    "_portable": {"_base"} | native("system"),
    **dict.fromkeys(["_linux", "_windows"], {"_base", "_portable"} | native("system")),
    "_system": {"_base", "_linux", "_windows"} | native("system"),
    "_driver": _SYSTEM | native("system", "support", "driver"),
    "_simulator": _DRIVER_AND_ABOVE,
    "_backings": _DRIVER_AND_ABOVE,
    "_debug": _DRIVER_AND_ABOVE | {"_backings"},
    "_pools": _DRIVER_AND_ABOVE | {"_backings", "_debug"},
    **dict.fromkeys(_FEATURES - {"_traces"}, _POOLS_AND_ABOVE),
    "_traces": _POOLS_AND_ABOVE | {"_simulator"},
    **dict.fromkeys(["_install", "_plot", "_c_interface"], _FEATURES_AND_ABOVE),
    **dict.fromkeys(["ipc", "mpi", "dask", "numba", "torch", "_cli", "__init__"], _ALL_ABOVE),
    "_run": _FEATURES_AND_ABOVE | {"_install", "torch", "__init__"},
}

LAYERS = NATIVE_LAYERS | PYTHON_LAYERS
PART_OF = {
    "_worker_pools": "dask",
    "__main__": "_cli",
    "_old_names": "__init__",
    "_public": "__init__",
}

_TEXT_OR_COMMENT = re.compile(
    r"""#[^\n]*|("{3}|'{3}|"|')(?:\\.|(?!\1)[^\\])*\1""",
    re.DOTALL,
)
_CYTHON_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*((?:from\b[\w. \t]+?)?\bc?import\b(?:\([^)]*\)|\\\n|[^\n;])+)",
    re.MULTILINE,
)


class Source(NamedTuple):
    path: Path  # from the checkout
    module: str


class Import(NamedTuple):
    source: Source
    line: int
    target: str

    def __str__(self) -> str:
        return f"{self.source.path.as_posix()}:{self.line}"


def find_sources(checkout: Path) -> Iterator[Source]:
    for folder, package in (PACKAGE, PACKAGE), ("cython_src", f"{PACKAGE}._native"):
        for path in sorted((checkout / folder).rglob("*")):
            parts = path.relative_to(checkout / folder).with_suffix("").parts
            declares_cupy = folder == "cython_src" and parts[0] == "cupy"
            if folder == "cython_src" and parts[0] in ("linux", "windows"):
                parts = ("system", *parts[1:])  # as the build installs either
            if path.suffix in (".py", ".pyi", ".pyx", ".pxd") and not declares_cupy:
                module = ".".join([package, *parts]).removesuffix(".__init__")
                yield Source(path.relative_to(checkout), module)


def layer_of(module: str) -> str:
    parts = module.split(".")[1:] or ["__init__"]
    layer = ".".join(parts[:2]) if parts[0] == "_native" else parts[0]
    return PART_OF.get(layer, layer)


def parse(path: Path) -> Iterator[tuple[int, ast.AST]]:
    """Yield nodes with their lines: all of Python's, and of Cython's only the imports."""
    text = path.read_text(encoding="utf-8")
    if path.suffix in (".py", ".pyi"):
        for node in ast.walk(ast.parse(text, path)):
            yield getattr(node, "lineno", 0), node
        return
    code = _TEXT_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    for match in _CYTHON_IMPORT.finditer(code):
        statement = ast.parse(re.sub(r"\bcimport\b", "import", match[1]), path).body[0]
        yield code.count("\n", 0, match.start(1)) + 1, statement


def imported_by(node: ast.AST, source: Source, modules: set[str]) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            home = source.module.split(".") + ["__init__"] * (source.path.stem == "__init__")
            origin = ".".join(filter(None, [*home[:-level], module]) if level else [module])
            members = [f"{origin}.{alias.name}" for alias in names]
            return sorted({member if member in modules else origin for member in members})
        case ast.Call(function, [ast.Constant(str(name)), *_]):
            if ast.unparse(function).endswith(("import_module", "__import__")):
                return [name]
    return []


def find_imports(checkout: Path, sources: list[Source]) -> Iterator[Import]:
    modules = {source.module for source in sources}
    modules |= {module.rpartition(".")[0] for module in modules}  # native folders have no file
    for source in sources:
        for line, node in parse(checkout / source.path):
            for target in imported_by(node, source, modules):
                if target.partition(".")[0] == PACKAGE and target != source.module:
                    yield Import(source, line, target)


def shortest_circle(start: str, imports_of: dict[str, list[Import]]) -> list[Import]:
    """The imports that lead from a module back to it, or none."""
    paths: deque[tuple[str, list[Import]]] = deque([(start, [])])
    seen = set()
    while paths:
        module, path = paths.popleft()
        for step in imports_of.get(module, []):
            if step.target == start:
                return [*path, step]
            if step.target not in seen:
                seen.add(step.target)
                paths.append((step.target, [*path, step]))
    return []


def find_circles(imports: list[Import]) -> Iterator[list[Import]]:
    imports_of: dict[str, list[Import]] = {}
    for step in imports:
        imports_of.setdefault(step.source.module, []).append(step)
    reported: set[str] = set()
    for module in sorted(imports_of):
        if module not in reported and (circle := shortest_circle(module, imports_of)):
            reported.update(step.target for step in circle)
            yield circle


def find_violations(checkout: Path) -> Iterator[str]:
    sources = list(find_sources(checkout))
    if not sources:
        yield f"{checkout}: has no sources"
    for source in sources:
        if (layer := layer_of(source.module)) not in LAYERS:
            yield f"{source.path.as_posix()}: {layer} is not in the table of layers"
    in_order = []
    for step in find_imports(checkout, sources):
        layer, other = layer_of(step.source.module), layer_of(step.target)
        if other == layer or other in LAYERS.get(layer, {other}):
            in_order.append(step)
        else:
            yield f"{step}: {layer} may not import {other} ({step.target})"
    # An import against the order closes many circles, and has been reported once already.
    for circle in find_circles(in_order):
        steps = ", ".join(f"{step} imports {step.target}" for step in circle)
        yield f"{circle[0]}: a circle: {steps}"


def main() -> int:
    checkout = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[2]
    violations = list(find_violations(checkout))
    for violation in violations:
        print(violation)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
