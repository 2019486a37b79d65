"""Which frames a stack keeps, whose code is the user's, and what stacks may take."""

import _thread
import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from polling import comes_true

from cupy_pools._native.usage.call_stacks import (
    current_stack,
    describe_stack,
    frames_of,
    interned_counts,
)

pytestmark = pytest.mark.no_cupy

PACKAGES = "/venv/lib/python3/site-packages"
IMPORT = "from cupy_pools._native.usage.call_stacks import *\n"


def function_in(file, module, name="f", **names):
    """Return a function that calls its first argument with the others."""
    names["__name__"] = module
    exec(compile(f"def {name}(f, *rest):\n return f(*rest)", file, "exec"), names)
    return names[name]


def library(module, name="f"):
    return function_in(f"{PACKAGES}/{module.replace('.', '/')}.py", module, name)


def through(*functions):
    return functions[0](*functions[1:], current_stack)


def in_thread(*functions):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(*functions, current_stack).result()


def site_of(stack):
    frames, site = frames_of(stack)
    return frames[site]


def test_a_stack_is_numbered_once_and_described_with_its_site():
    job = function_in("job.py", "job", "step"), library("solver", "solve"), library("cupy")
    first, again = (in_thread(*job) for _ in range(2))
    assert first == again != in_thread(*job[:2])
    assert describe_stack(first).splitlines()[:3] == [
        f"   {PACKAGES}/cupy.py:2 in f",
        f"   {PACKAGES}/solver.py:2 in solve",
        "-> job.py:2 in step",
    ]
    assert describe_stack(through(function_in("a\x1b\n", "job"))).startswith(r"-> 'a\x1b\n:2")


def test_lines_agree_with_python_in_generators_and_class_bodies():
    def steps():
        yield current_stack(), sys._getframe().f_lineno
        yield current_stack(), sys._getframe().f_lineno

    class Body:
        found = current_stack(), sys._getframe().f_lineno

    for stack, line in [*steps(), Body.found]:
        assert site_of(stack)[:2] == (__file__, line)


@pytest.mark.parametrize(
    ("file", "module", "names", "is_users"),
    [
        ("/home/me/src/solver/core.py", "solver.core", {}, True),  # editable, or by the script
        ("/home/me/random.py", "random", {}, True),
        ("/tmp/ipykernel_7/123.py", "__main__", {}, True),
        ("<ipython-input-3-abc>", "__main__", {}, True),
        ("<stdin>", "__main__", {"__file__": "<stdin>"}, True),
        ("<string>", "__main__", {}, True),
        ("<string>", "__main__", {"__file__": "job.py"}, False),  # a dataclass's __init__
        ("<lambdifygenerated-1>", None, {}, False),
        ("<frozen importlib._bootstrap>", "importlib._bootstrap", {}, False),
        (os.__file__, "os", {}, False),
        (f"{PACKAGES}/solver/core.py", "solver.core", {}, False),
        ("/usr/lib/python3/dist-packages/solver.py", "solver", {}, False),
        ("/home/me/src/cupy/cupy/_creation/basic.py", "cupy._creation.basic", {}, False),
    ],
)
def test_whose_code_is_the_users(file, module, names, is_users):
    stack = through(function_in("job.py", "job"), function_in(file, module, **names))
    assert site_of(stack)[0] == (file if is_users else "job.py")


def test_a_deep_library_keeps_the_users_frame_and_its_call():
    inner = [library("solver", f"level{depth}") for depth in range(200)]
    frames, site = frames_of(through(function_in("job.py", "job", "step"), *inner))
    assert [frame[2] for frame in frames[: site + 2]] == [
        *(f"level{depth}" for depth in (199, 198, 197, 196, 195, 0)),
        "step",
        "through",
    ]
    assert len(frames) == 16


def test_a_thread_with_only_library_frames_has_the_innermost_outside_cupy():
    stack = in_thread(library("distributed"), library("dask.array"), library("cupy"))
    assert site_of(stack)[3] == "dask.array"
    assert site_of(in_thread(library("cupy")))[3] == "concurrent.futures.thread"


@pytest.mark.parametrize("callers", [[], [library("cupy")]])
def test_a_thread_that_python_did_not_start_has_no_site(callers):
    found = []
    first, *rest = *callers, current_stack
    calls = map(first, rest) if rest else iter(first, None)
    _thread.start_new_thread(found.extend, (map(next, [calls]),))
    assert comes_true(lambda: found, 60)
    frames, site = frames_of(found[0])
    assert (len(frames), site) == (len(callers), None)
    assert callers or describe_stack(found[0]) == "-> <native code>"


@pytest.mark.parametrize("command", [["bin/tool"], ["-m", "program"]])
def test_a_program_that_is_installed_is_the_users(python, tmp_path, command):
    packages = tmp_path / "lib/site-packages"
    files = {
        "bin/tool": "import sys\nfrom program.cli import main\nif 1:\n    sys.exit(main())\n",
        packages / "program/__main__.py": "from program.cli import main\nmain()\n",
        packages / "program/cli.py": "import solver\ndef main():\n    solver.solve()\n",
        packages / "solver.py": IMPORT + "def solve(): print(describe_stack(current_stack()))",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    path = os.pathsep.join([str(packages), *sys.path])
    lines = python(*command, PYTHONPATH=path).stdout.splitlines()
    assert lines[1] == f"-> {packages / 'program/cli.py'}:3 in main"


def test_recursion_does_not_multiply_stacks():
    def tree(depth):
        if not depth:
            return {current_stack()}
        left = tree(depth - 1)
        return left | tree(depth - 1)

    assert len(tree(10)) == 1


def test_code_that_is_compiled_again_adds_nothing_and_is_not_kept():
    counts, deaths = set(), []
    for _ in range(50):
        function = function_in("cell.py", "job")
        through(function)
        counts.add(interned_counts())
        deaths.append(weakref.ref(function.__code__))
    del function
    gc.collect()
    assert len(counts) == 1
    assert not any(death() for death in deaths)


def test_endless_code_takes_bounded_room_and_loses_detail_first(python):
    program = IMPORT + (
        "code = compile('current_stack()', '', 'eval')\n"
        "def at(file): return eval(code.replace(co_filename=file))\n"
        "early = at('early.py')\n"
        "for number in range(34_000): at(f'<generated-{number}>')\n"
        "print(describe_stack(at('<more>')).splitlines()[0])\n"
        "for number in range(10): at(f'{number}.py')\n"
        "print(describe_stack(at('late.py')))\n"
        "for number in range(34_000): at(f'{number}.py')\n"
        "for number in range(10): at(f'<generated-{number}>')\n"
        "print(describe_stack(at('last.py')), interned_counts())\n"
        "print(describe_stack(early))\n"
    )
    assert python("-c", program).stdout.splitlines() == [
        "-> <generated code>",
        "-> late.py:1 in <module>",
        "-> <unknown> (65536, 65536)",
        "-> early.py:1 in <module>",
        "   <string>:3 in at",
        "   <string>:4 in <module>",
    ]


def test_stacks_are_taken_in_finalizers_and_at_shutdown(python):
    program = IMPORT + (
        "import os\n"
        "class Late:\n"
        "    def __del__(self, take=current_stack, show=describe_stack, write=os.write):\n"
        "        write(1, show(take()).encode()[:14] + b'|')\n"
        "def generator():\n"
        "    held = Late()\n"
        "    yield\n"
        "next(generator())\n"
        "os.late = Late()\n"
    )
    assert python("-c", program).stdout == "-> <string>:5 |" * 2
