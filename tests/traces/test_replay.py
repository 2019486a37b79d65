import gc
import gzip
import json
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
from platforms import IS_LINUX

import cupy_pools
from cupy_pools._cli.replay import run_replay
from cupy_pools._simulator.cupy_pool import Chunk, CupyPool
from cupy_pools._simulator.replay_gpu import MOST_STREAMS, StreamHandles
from cupy_pools._traces.cupy_replay import CupyCard, CupyTrials
from cupy_pools._traces.readers.events import ALLOC, FREE, REFUSED
from cupy_pools._traces.replay import (
    LARGEST_CARD,
    Failure,
    Outcome,
    replay_events,
    smallest_card,
)

pytestmark = [pytest.mark.no_cupy, pytest.mark.filterwarnings("ignore:.*never deallocated")]

MIB, GIB = 1 << 20, 1 << 30
SAMPLE = Path(__file__).parents[1] / "data/trace_v1.jsonl"


def alloc(name, size, **keys):
    return {"op": "alloc", "id": name, "size": size, **keys}


def free(name, **keys):
    return {"op": "free", "id": name, **keys}


@pytest.fixture
def write(tmp_path):
    def write(*records):
        header = {"format": "cupy-pools-trace", "version": 1}
        path = tmp_path / "job.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in (header, *records)))
        return path

    return write


@pytest.fixture
def verdict(capsys):
    def verdict(path, capacity=None, **options):
        status = run_replay(str(path), capacity, options, as_json=True)
        document = json.loads(capsys.readouterr().out)
        assert status == (0 if document["fits"] else 1)
        return document

    return verdict


@pytest.fixture
def cli(python):
    return lambda *words, **variables: python("-m", "cupy_pools", "replay", *words, **variables)


def test_the_sample_fits(cli):
    result = cli(SAMPLE, "--capacity", "256MiB")
    assert result.returncode == 0
    assert result.stdout.startswith("The job fits in 256.0 MiB on each GPU, 1.33x")
    assert "192.0 MiB live" in result.stdout
    assert "driver calls" in result.stdout
    assert "line 9: the recorded job was refused 1.0 GiB and carried on" in result.stderr


@pytest.mark.parametrize("flags", [["--capacity=180MiB"], ["--capacity=1G", "--limit=180M"]])
def test_the_request_that_does_not_fit_is_named(cli, flags):
    result = cli(SAMPLE, *flags)
    assert result.returncode == 1
    assert "line 11: id 6, 134217728 bytes (128.0 MiB) on stream 0" in result.stdout


def test_json(verdict):
    document = verdict(SAMPLE, 180 * MIB)
    assert (document["format"], document["version"]) == ("cupy-pools-replay", 1)
    assert (document["events"], document["needed_bytes"]) == (12, 192 * MIB + 512)
    assert document["peak_live_bytes"] == 160 * MIB + 512
    assert document["failure"].items() >= {"line": 11, "id": 6, "size": 128 * MIB}.items()
    assert [device["live_bytes"] for device in document["devices"]][1] == 16 * MIB


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["missing.jsonl"], "missing.jsonl: No such file"),
        (["\x1b[2J"], r"'\x1b[2J': " + ("No such file" if IS_LINUX else "Invalid")),
        (["."], "Is a directory"),
        (["job.jsonl", "--capacity", "1M", "--json"], 'job.jsonl: line 3: "id" is -2'),
        (["job.jsonl"], 'job.jsonl: line 3: "id" is -2'),
        ([SAMPLE, "--capacity", "80%"], "--capacity='80%'"),
        ([SAMPLE, "--max-idle", "lots"], "--max-idle='lots'"),
        ([SAMPLE, "80GiB"], "unexpected argument 80GiB"),
    ],
)
def test_bad_input_is_status_2(cli, write, words, reason):
    write(alloc(1, GIB), free(-2))
    result = cli(*words)
    assert (result.returncode, result.stdout) == (2, "")
    assert reason in result.stderr
    assert "Traceback" not in result.stderr


def test_a_search_reads_a_cut_off_pipe_without_cupy(python):
    code = """
        import os, sys
        sys.modules["cupy"] = None
        reader, writer = os.pipe()
        os.write(writer, open(sys.argv[1], "rb").read()[:-9])
        os.close(writer)
        os.dup2(reader, 0)
        from cupy_pools._cli import main
        sys.argv[1:] = ["replay", "-"]
        sys.exit(main())
        """
    result = python(SAMPLE, code=code)
    assert result.returncode == 0, result.stderr
    assert "standard input: line 13 is cut off" in result.stderr
    assert 192 < int(result.stdout.split("--capacity ")[1].split("MiB")[0]) <= 202


def test_a_closed_pipe_leaves_the_status_alone(python):
    code = """
        import os, sys
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        from cupy_pools._cli import main
        sys.exit(main())
        """
    assert python("replay", SAMPLE, code=code).returncode == 0


@pytest.mark.parametrize("full", [["stdout"], ["stderr"], ["stdout", "stderr"]])
def test_a_full_disk_is_no_verdict(monkeypatch, capsys, full):
    with (
        open("/dev/full", "w") as out,
        open("/dev/full", "w") as err,
        monkeypatch.context() as m,
    ):
        for name in full:
            m.setattr(sys, name, out if name == "stdout" else err)
        assert run_replay(str(SAMPLE), GIB, {}, as_json=False) == 2
    # Closing the files has flushed them, as Python does at its exit.
    assert ("cannot be written: No space left" in capsys.readouterr().err) == (
        full == ["stdout"]
    )


@pytest.mark.parametrize("capacity", [None, GIB])
def test_progress_shows_on_a_terminal_alone_and_is_erased(monkeypatch, capsys, write, capacity):
    path = str(write(*(alloc(name, 512) for name in range(2048))))
    monkeypatch.setattr("cupy_pools._traces.progress._FIRST_WAIT", 0)
    monkeypatch.setattr("cupy_pools._traces.progress._INTERVAL", 0)
    run_replay(path, capacity, {}, as_json=True)
    quiet = capsys.readouterr()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_replay(path, capacity, {}, as_json=True)
    shown = capsys.readouterr()
    assert (quiet.err, shown.out) == ("", quiet.out)
    assert ("replaying: 1,024 events" if capacity else "this pool in 2 MiB: 50%") in shown.err
    assert shown.err.endswith("\r\x1b[K")


def test_a_gzipped_trace_is_known_by_its_content(tmp_path, verdict):
    (tmp_path / "job").write_bytes(gzip.compress(SAMPLE.read_bytes()))
    assert verdict(tmp_path / "job") == verdict(SAMPLE)


def test_a_trace_that_begins_in_mid_run_replays(write, verdict):
    found = verdict(write(free(1), free(2), alloc(3, 8 * MIB), alloc(4, 16 * MIB)), GIB)
    assert (found["fits"], found["peak_live_bytes"]) == (True, 24 * MIB)
    assert "2 frees with no allocation" in found["warnings"][0]


@pytest.mark.parametrize("records", [[], [free(1)], [{"op": "enter", "name": "solve"}]])
def test_a_trace_without_allocations_is_not_said_to_fit(write, verdict, capsys, records):
    assert "no allocations" in verdict(write(*records), GIB)["warnings"][-1]
    run_replay(str(write(*records)), None, {}, as_json=False)
    assert capsys.readouterr().out.startswith("There are no allocations to replay")


@pytest.mark.parametrize(
    ("capacity", "limit", "remedy"),
    [(800 * MIB, None, "Use a larger card"), (GIB, "800MiB", "Raise the limit")],
)
def test_less_room_than_the_live_peak_gets_no_advice_that_cannot_help(
    write, verdict, capacity, limit, remedy
):
    path = write(*(alloc(name, 9 * MIB // 4) for name in range(400)))
    figures, advice = verdict(path, capacity, limit=limit)["failure"]["explanation"].split("\n")
    assert figures.startswith("requested 2.2 MiB")
    assert advice == f"{remedy}, or keep less live: on any pool the job needs 900.0 MiB."


def test_a_search_without_a_temporary_folder_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("cupy_pools._traces.event_buffer._IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert run_replay(str(SAMPLE), None, {}, as_json=False) == 2
    assert "set TMPDIR" in capsys.readouterr().err


def test_the_environment_changes_nothing(cli, write):
    growing = [(alloc(i, (100 + 20 * i) * MIB), free(i)) for i in range(40)]
    words = write(*(record for pair in growing for record in pair)), "--capacity=80G", "--json"
    variables = {"CUPY_GPU_MEMORY_LIMIT": "1000", "CUPY_POOLS_LIMIT": "1M", "PMI_RANK": "0"}
    plain = cli(*words)
    assert (plain.returncode, plain.stdout) == (0, cli(*words, **variables).stdout)


def test_pool_options_apply(write, verdict):
    path = write(alloc(1, 512))
    assert verdict(path, GIB, reserve="50%")["peak_reserved_bytes"] == GIB // 2
    assert not verdict(write(alloc(1, 2 * MIB)), limit="1MiB")["fits"]


def test_extreme_traces(write, verdict):
    assert verdict(write())["capacity_bytes"] == 0
    assert verdict(write(alloc(1, 0), alloc(2, 0), free(1), free(2)), 0)["fits"]
    assert verdict(write(alloc(1, 2**63 - 1)))["failure"]["id"] == 1
    assert verdict(write(alloc(1, 2**42), alloc(2, 2**42)), 2**63 - 1)["fits"]


def test_phases_change_nothing(write, verdict):
    enter, leave = ({"op": op, "name": "solve"} for op in ("enter", "leave"))
    plain = verdict(write(alloc(1, 8 * MIB), free(1)))
    assert verdict(write(leave, enter, alloc(1, 8 * MIB), enter, free(1), leave)) == plain


def test_a_trim_is_replayed(write, verdict):
    for keys, calls in ({}, 1), ({"trim": 0}, 2), ({"trim": GIB}, 1):
        path = write(alloc(1, 8 * MIB), free(1), alloc(2, 8 * MIB, **keys))
        assert verdict(path, GIB)["driver_allocations"] == calls


def test_streams_keep_their_memory_apart(write, verdict):
    for stream, calls in (5, 1), (6, 2):
        path = write(alloc(1, 8 * MIB, stream=5), free(1), alloc(2, 8 * MIB, stream=stream))
        assert verdict(path, GIB)["driver_allocations"] == calls


def test_thousands_of_streams_take_turns():
    turns = [(("alloc", 0, 64 * MIB, stream), ("free", 0)) for stream in range(5000)]
    outcome = replay_events((event for turn in turns for event in turn), "66MiB")
    assert (outcome.fits, outcome.stats.allocations) == (True, 5000)


def test_memory_does_not_follow_the_number_of_streams(write, verdict):
    def peak_for(count):
        turns = [(alloc(0, 1024, stream=stream), free(0)) for stream in range(count)]
        path = write(*(record for turn in turns for record in turn))
        tracemalloc.start()
        try:
            assert verdict(path, 80 * GIB)["cupy"]["driver_allocations"] == MOST_STREAMS + 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_for(8 * MOST_STREAMS) < 1.1 * peak_for(2 * MOST_STREAMS)


def test_cupys_model_leaves_nothing_to_the_garbage_collector(no_automatic_gc):
    def chunks_in_memory():
        return sum(type(thing) is Chunk for thing in gc.get_objects())

    pool = CupyPool(GIB)
    pool.free(pool.malloc(3 * MIB))
    chunks = [pool.malloc(MIB) for _ in range(3)]
    before = chunks_in_memory()
    for index in 0, 1, 0:  # the middle one comes last, and merges both ways
        pool.free(chunks.pop(index))
    assert chunks_in_memory() == before - 2


def test_only_the_stream_that_has_rested_longest_loses_its_handle():
    handles = StreamHandles()
    given = [handles.use(0, number) for number in range(MOST_STREAMS + 1)]
    assert len({*given, handles.use(1, 1)}) == MOST_STREAMS + 2
    assert [handles.use(0, number) for number in (1, 9999, 0)] == [given[1], given[2], given[0]]


@pytest.mark.parametrize("limit", [None, "90%", "150MiB"])
def test_a_trial_of_cupys_pool_is_skipped_only_if_its_outcome_is_known(limit):
    dice, events, live = random.Random(0), [], []
    for name in range(60):
        if len(live) > 8:
            events.append(live.pop(dice.randrange(len(live))))
        rest = name, dice.randrange(32 * MIB), name % 2, name % 3 // 2, 0
        events.append((ALLOC if name % 20 else REFUSED, *rest))
        live.append((FREE, *rest))
    trials, skipped = CupyTrials(limit), 0
    for capacity in dice.sample(range(0, 300 * MIB, 2 * MIB), 150):
        card, unread = CupyCard(capacity, limit), iter(events)
        card.run(events)
        assert trials.attempt(unread, capacity) == card.outcome()
        skipped += next(unread, None) is events[0]
    assert skipped > 50 or limit == "90%"


def stranding_job(write):
    """CuPy's pool cuts the small array from the first segment, which then cannot go back."""
    return write(
        alloc(1, 100 * MIB), free(1), alloc(2, 2 * MIB), alloc(3, 120 * MIB), free(3), free(2)
    )


def test_a_search_finds_the_smallest_card_for_both_pools(write, verdict):
    path = stranding_job(write)
    found = verdict(path, backing="vmm")
    assert found["cupy"] == {
        "fits": True,
        "capacity_bytes": 220 * MIB,
        "peak_reserved_bytes": 220 * MIB,
        "driver_allocations": 2,
        "driver_releases": 0,
    }
    in_ours, in_cupys = found["estimated_driver_seconds"]
    assert (in_ours["capacity_bytes"], in_ours["cupy"]) == (found["capacity_bytes"], None)
    assert (in_cupys["capacity_bytes"], in_cupys["cupy"]) == (220 * MIB, 0.0004)
    for card in (in_ours, in_cupys):
        alone = verdict(path, card["capacity_bytes"], backing="vmm")
        assert alone["estimated_driver_seconds"] == [card]
        assert (alone["fits"], alone["cupy"]["fits"]) == (True, card is in_cupys)


def test_the_text_has_both_pools_and_calls_the_times_estimates(write, capsys):
    path = write(alloc(1, 8 * MIB), free(1), alloc(2, 8 * MIB, trim=0))
    assert run_replay(str(path), None, {"backing": "malloc"}, as_json=False) == 0
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "Beside a model of CuPy's pool. Times are estimates, for an H100 or H200.",
        "                         this pool      CuPy's pool",
        "  smallest card          8 MiB, 1.00x   8 MiB, 1.00x",
        "  driver time in 8 MiB   1.2 ms         1.2 ms",
    ]
    assert run_replay(str(stranding_job(write)), 128 * MIB, {"backing": "vmm"}, False) == 0
    assert capsys.readouterr().out.endswith(" ms      does not fit\n")


def test_each_kind_of_call_has_its_price(write, verdict):
    small = [alloc(name, 512) for name in range(3)]
    path = write(*small, free(0), alloc(3, 8 * MIB, device=1), alloc(4, 4 * MIB, trim=0))
    found = verdict(path, GIB, backing="vmm")
    price, [seconds] = found["estimated_seconds_per_call"], found["estimated_driver_seconds"]
    assert seconds["cupy"] == pytest.approx(2 * price["mallocs"] + 4 * price["small_calls"])
    calls = ["barriers", "page_creations", "page_maps", "page_unmaps", "page_releases"]
    ours = sum(price[call] * device[call] for call in calls for device in found["devices"])
    assert seconds["ours"] == pytest.approx(ours) != 0


def test_cupys_pool_has_the_limit_and_the_streams_but_no_say_in_the_status(write, verdict):
    path = write(alloc(1, 8 * MIB, stream=1), free(1), alloc(2, 8 * MIB, stream=2))
    counts = [verdict(path, 16 * MIB, limit=limit)["cupy"] for limit in (None, "50%", "25%")]
    assert [(one["driver_allocations"], one["driver_releases"]) for one in counts] == [
        (2, 0),
        (2, 1),
        (0, 0),
    ]
    nowhere = verdict(path, limit="4MiB")
    assert (nowhere["cupy"]["fits"], nowhere["estimated_driver_seconds"]) == (False, [])


def test_cupys_pool_need_fit_a_refused_request_only_if_it_was_the_last(write, verdict):
    refusal = alloc(1, GIB, refused=True), free(1)
    assert not verdict(write(*refusal), 8 * MIB)["cupy"]["fits"]
    assert verdict(write(*refusal, alloc(2, MIB)), 8 * MIB)["cupy"]["fits"]
    assert not verdict(write(alloc(1, GIB), free(1), alloc(2, MIB)), 8 * MIB)["cupy"]["fits"]


def test_the_card_for_a_job_that_died(make_gpu, tmp_path, verdict):
    pool, path = make_gpu(GIB).raw_pool(), tmp_path / "job.jsonl"
    with cupy_pools.trace(path, pool=pool):
        kept = pool.allocate(600 * MIB)
        with pytest.raises(MemoryError):
            pool.allocate(500 * MIB)
        pool.deallocate(kept)
    assert verdict(path, GIB)["failure"]["size"] == 500 * MIB
    found = verdict(path)
    assert found["capacity_bytes"] == found["needed_bytes"] == 1100 * MIB
    assert "may need more" in found["warnings"][0]


@pytest.mark.parametrize("seed", range(4))
def test_a_replay_does_what_the_job_did(make_gpu, tmp_path, verdict, seed):
    gpu, path = make_gpu(GIB, granularity=2 * MIB), tmp_path / "job.jsonl"
    pool, dice, live = gpu.raw_pool(), random.Random(seed), []
    pool._under_mpi = False
    streams = [gpu.null, gpu.stream(), gpu.stream()][: seed + 1]
    with cupy_pools.trace(path, pool=pool):
        for _ in range(400):
            with dice.choice(streams):
                if len(live) > 10:
                    pool.deallocate(live.pop(dice.randrange(len(live))))
                live.append(pool.allocate(int(2 ** dice.uniform(9, 27))))
    replayed = verdict(path, GIB)["devices"][0]
    for name in "peak_live_bytes", "peak_reserved_bytes", "driver_allocations", "barriers":
        assert replayed[name] == getattr(pool.stats(), name)
    found = verdict(path)["capacity_bytes"]
    assert verdict(path, found)["fits"]
    assert not verdict(path, found - 2 * MIB)["fits"]


@pytest.mark.parametrize(("ratio", "most_passes"), [(1, 1), (1.03, 8), (1.25, 13), (9, 18)])
def test_the_search_takes_few_passes(ratio, most_passes):
    peak, tried = 80 * GIB, []

    def attempt(capacity):
        tried.append(capacity)
        return outcome_of(capacity, capacity >= ratio * peak)

    assert 1 <= smallest_card(attempt, peak).capacity / (ratio * peak) <= 1.003
    assert len(tried) <= most_passes


def outcome_of(capacity, fits):
    return Outcome(capacity, [], None if fits else Failure(2, 0, 1, 0, 0, ""), [])


@pytest.mark.parametrize("seed", range(20))
def test_the_search_answers_with_a_size_that_fits_however_erratic_fit_is(seed):
    def fits(capacity):
        return random.Random(capacity + seed).random() < capacity / GIB - 1

    found = smallest_card(lambda capacity: outcome_of(capacity, fits(capacity)), GIB)
    assert fits(found.capacity)
    assert found.capacity < LARGEST_CARD


def test_memory_does_not_follow_the_files_length(write, verdict):
    def peak_for(count):
        pairs = [(alloc(i, (1 + i % 7) * MIB, trim=0), free(i)) for i in range(count)]
        path = write(*(record for pair in pairs for record in pair))
        tracemalloc.start()
        try:
            assert verdict(path, GIB)["driver_allocations"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Python's own tables grow now and then, whereas a leak would show every time.
    assert any(peak_for(4400) < peak_for(400) + 4000 * 16 for _ in range(3))


@pytest.mark.parametrize("event", [("free", 2), ("alloc", 1, 8, 0), ("alloc", 2), ("trim", 1)])
def test_bad_tuples(event):
    with pytest.raises(ValueError, match="event 2 is"):
        replay_events([("alloc", 1, 8, 0), event], GIB)


def test_a_replay_predicts_the_overflow_and_finds_the_least_that_fits(write, verdict):
    path = write(alloc(1, 60 * MIB), alloc(2, 70 * MIB), free(1), alloc(3, 10 * MIB))
    ample = verdict(path, 100 * MIB, overflow="100TiB")  # more than this machine has
    assert ample["fits"]
    assert ample["devices"][0]["peak_overflow_bytes"] == 30 * MIB
    assert ample["least_overflow_bytes"] == 30 * MIB
    short = verdict(path, 100 * MIB, overflow="28MiB")
    assert (short["fits"], short["least_overflow_bytes"]) == (False, 30 * MIB)
    assert verdict(path, 200 * MIB, overflow="1GiB")["least_overflow_bytes"] == 0
    assert verdict(path, GIB, overflow="0", limit="50MiB")["least_overflow_bytes"] == 80 * MIB
    assert verdict(path, overflow="30MiB")["capacity_bytes"] == 100 * MIB


def test_overflow_on_the_command_line(write, cli):
    path = write(alloc(1, 130 * MIB))
    result = cli(path, "--capacity", "100MiB", "--overflow", "1GiB")
    assert (result.returncode, result.stderr) == (0, "")
    assert "needs 30.0 MiB of host memory (--overflow 30MiB)" in result.stdout
    result = cli(path, "--overflow", "1GiB", "--backing", "malloc")
    assert result.returncode == 2
    assert "overflow='1GiB' needs the arena" in result.stderr
