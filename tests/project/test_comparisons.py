"""The comparisons with peers and with CuPy's own tests hide nothing."""

import allocators
import costs
import peers
import pytest
from cupy_suite import compare
from trials import CUPY, OURS, TORCH


def test_a_peer_that_is_missing_or_too_slow_is_shown_as_such(monkeypatch):
    def missing():
        raise ImportError("not here")

    class Present:
        def free_all_blocks(self):
            pass

    class Fast(Present):
        pass

    class Slow(Present):
        pass

    turns = []

    def take_turn(case, make):
        turns.append(make)
        return {Fast: 1.0, Present: 3.0, Slow: None}[make]

    field = {OURS: Fast, peers.FLOOR: missing, CUPY: Present, TORCH: Slow}
    monkeypatch.setattr(allocators, "PEERS", field)
    monkeypatch.setattr(allocators, "take_turn", take_turn)
    results = allocators.compare(None, 3, allocators.find_missing())
    cells = allocators.row("case", results, 1, 0)
    assert cells == ["case", "1", "missing", "3", "timed out", "3.00x", "-"]
    assert turns == [Fast, Present, Slow, Present, Fast, Present, Fast]


def test_a_case_stops_at_its_deadline():
    calls = []
    with pytest.raises(TimeoutError):
        costs.repeat(calls.append, 0, 5000)(0.0)
    assert len(calls) == 1


def test_a_difference_is_any_other_outcome_of_a_test_that_was_reached():
    ours = {"same": ["failed"], "worse": ["failed"], "late": ["not run"]}
    theirs = {"same": ["failed"], "worse": ["passed"], "late": ["passed"], "lost": ["passed"]}
    assert compare.differences(ours, theirs) == {
        "lost": ("absent", "passed"),
        "worse": ("failed", "passed"),
    }


@pytest.mark.parametrize("backing", ["auto", "debug"])
def test_only_the_listed_differences_are_known(backing):
    reuse = "cuda_tests/test_memory.py::TestAllocator_0::test_reuse_between_thread"
    assert compare.is_known("test_memory_hook.py::TestMemoryHook::test_hook", backing)
    assert not compare.is_known("sorting_tests/test_sort.py::TestSort::test_sort", backing)
    assert compare.is_known(reuse, backing) == (backing == "debug")
