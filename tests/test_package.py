import ctypes
import itertools
import shutil
import sys
from pathlib import Path

import pytest

import cupy_pools
from cupy_pools._native import pool as engine

CHECKOUT = Path(__file__).parents[1]


def test_the_unbuilt_checkout_does_not_hide_the_installed_engine(python):
    code = "import cupy_pools as p; print(p.__file__, len(p.HostMemoryPool().malloc(5)))"
    result = python(code=code, cwd=CHECKOUT)
    assert result.stdout == f"{CHECKOUT / 'cupy_pools/__init__.py'} 5\n", result.stderr


def test_a_checkout_that_was_never_built_says_so(python, tmp_path):
    shutil.copytree(CHECKOUT / "cupy_pools", tmp_path / "cupy_pools")
    assert "has not been built" in python("-SE", "-c", "import cupy_pools").stderr


def test_other_systems_get_a_clear_error(python):
    result = python(code="import sys; sys.platform = 'darwin'; import cupy_pools")
    assert "Linux only, not on darwin" in result.stderr


def test_host_pools_need_no_cupy(python):
    result = python(
        code="""
        import sys
        sys.modules["cupy"] = None
        import cupy_pools
        print(cupy_pools.HostMemoryPool().empty(3).shape)
        cupy_pools.install()
        """
    )
    assert result.stdout == "(3,)\n"
    assert "install cupy-cuda12x or cupy-cuda13x" in result.stderr


def test_nothing_is_public_by_accident():
    public = [name for name in dir(cupy_pools) if not name.startswith("_")]
    assert public == sorted(cupy_pools.__all__)


def test_the_interpreter_is_told_that_the_engine_needs_the_gil():
    if sys.version_info < (3, 13):
        pytest.skip("modules declare this from Python 3.13 on")

    class Slot(ctypes.Structure):
        _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_size_t))

    definition_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
    definition = definition_of(("PyModule_GetDef", ctypes.pythonapi))(engine)
    m_slots = definition + object.__basicsize__ + 7 * ctypes.sizeof(ctypes.c_void_p)
    slots = ctypes.POINTER(Slot).from_address(m_slots)
    declared = itertools.takewhile(lambda slot: slot.id, slots)
    py_mod_gil, gil_used = 4, 0
    assert {slot.id: slot.value for slot in declared}.get(py_mod_gil, gil_used) == gil_used
