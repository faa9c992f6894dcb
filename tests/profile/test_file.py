import dataclasses
import json
import os
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Union, get_args, get_origin, get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebpf_trace.analysis.findings import with_stored_findings
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.communicators import runs_of
from ebpf_trace.profile.file import MAX_FILE_BYTES, BadProfile, from_json, read, to_json
from ebpf_trace.profile.histogram import SIZE, Buckets
from ebpf_trace.profile.history import History
from ebpf_trace.profile.model import Profile
from ebpf_trace.profile.stacks import STATES, Frame, Stacks, StackTime, pack
from ebpf_trace.views.csv import to_csv
from ebpf_trace.views.html.page import to_html
from ebpf_trace.views.tau import to_files
from tests.profile.made_up import STORED, leaves, process, profile

MINIMAL = """{"format": 1,
 "processes": [{"pid": 9, "rank": 0, "comm": "app",
   "functions": [{"lib": "mpi", "name": "MPI_Send", "calls": 10, "exact": true, "errors": 0, "bytes": 800,
                  "total_ns": 9000, "self_ns": 9000, "min_ns": 200, "p50_ns": 800, "p99_ns": 4000, "max_ns": 5000}],
   "in_flight": [{"name": "MPI_Recv", "age_ns": 2000}],
   "regions": [{"name": "solve", "calls": 1, "total_ns": 50000}]}],
 "findings": [{"kind": "straggler", "ranks": [2], "text": "Rank 2 is late."}],
 "lost": {"table_full": 0},
 "notes": ["A note."]}"""

quick = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def values(hint):
    """Anything that the model's types allow, so that a new field is covered without a word here."""
    if hint == Buckets:
        buckets = st.dictionaries(st.integers(0, SIZE.overflow), st.integers(1, 2**64), max_size=3)
        return buckets.map(lambda counts: tuple(sorted(counts.items())))
    if hint is Stacks:
        frames = st.lists(st.builds(Frame, *map(values, get_type_hints(Frame).values())), max_size=3).map(tuple)
        rows = st.builds(StackTime, frames, st.sampled_from(STATES), values(int))
        return st.builds(pack, st.lists(rows, max_size=3), st.booleans())
    if hint == tuple[tuple[int, int, int], ...]:
        return st.sets(st.integers(0, 9)).map(runs_of)
    if hint is History:
        series = st.lists(st.integers(0, 100), min_size=3, max_size=3).map(tuple)
        states = st.dictionaries(st.sampled_from(STATES), series, max_size=2)
        return st.builds(History, st.integers(0, 2**41), st.sampled_from([1, 125, 4000]), series, series, states)
    if get_origin(hint) in (Union, UnionType):
        return st.one_of(*map(values, get_args(hint)))
    if get_origin(hint) is tuple:
        return st.lists(values(get_args(hint)[0]), max_size=2).map(tuple)
    if get_origin(hint) is Mapping:
        return st.dictionaries(*map(values, get_args(hint)), max_size=2)
    if dataclasses.is_dataclass(hint):
        hints = get_type_hints(hint)
        return st.builds(hint, **{name: values(hints[name]) for name in hints if not name.startswith("stated_")})
    words = st.sampled_from(["mpi", "omp", "cuda", "collective", "parallel", "hung", 'é "<b>\\ =1'])
    numbers = st.integers(0, 3) | st.integers(0, 2**70)
    return {NoneType: st.none(), bool: st.booleans(), int: numbers, float: st.floats(0, 2e9), str: words}[hint]


def test_the_stored_profile_opens_whole():
    stored = read(STORED)
    assert set(leaves(json.loads(STORED.read_bytes()))) <= set(leaves(json.loads(to_json(stored))))
    send = stored.processes[1].functions[1]
    assert (send.name, send.calls, send.bytes, send.sizes) == ("MPI_Send", 100, 160_000, ((12, 100),))
    assert str(stored.processes[0].in_flight[1].site) == "halo.c:17"
    assert stored.processes[0].labels["user"] == "zoë"


@quick
@given(values(Profile))
def test_any_profile_comes_back_the_same_and_can_be_reported(original):
    assert from_json(to_json(original)) == original
    judged = with_stored_findings(original)
    assert to_html(judged).endswith("</html>\n")
    assert to_csv(judged).startswith("host,")
    assert len(dict(to_files(judged))) <= len(judged.processes)


def test_a_minimal_file_keeps_what_it_states():
    minimal = from_json(MINIMAL)
    (only,) = minimal.processes
    (send,) = only.functions
    assert (send.bytes, send.p50_ns, send.p99_ns) == (800, 800, 4000)
    assert (only.in_flight[0].lib, only.regions[0].name, minimal.findings[0].ranks) == ("mpi", "solve", (2,))
    assert json.loads(to_json(minimal))["start_time"] is None
    assert from_json(to_json(minimal)) == minimal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [MINIMAL, STORED.read_text(encoding="utf-8")], ids=["minimal", "stored"])
def test_encoding_layout_and_unknown_keys_change_nothing(tmp_path, text, encoding):
    document = json.loads(text) | {"added_later": [1]}
    document["processes"][0]["functions"][0]["added_later"] = {}
    path = tmp_path / "copy.json"
    path.write_text(json.dumps(document, indent="\t", sort_keys=True), encoding=encoding, newline="\r\n")
    assert read(path) == from_json(text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (MINIMAL[:200], "cut short"),
        (MINIMAL + MINIMAL, "damaged at line 9"),
        (MINIMAL.replace('"calls": 10,', '"calls": 10'), "damaged at line 3"),
        (MINIMAL.encode().replace(b"app", b"\xff"), "is not valid UTF-8"),
        (b"\x7fELF\2\1\1", "not an ebpf-trace profile"),
        (b"\x1f\x8b\x08", "compressed"),
        ("[1]", "not an ebpf-trace profile"),
        ('{"traceEvents": []}', 'no "format"'),
        ('{"format": true, "processes": []}', 'no "format"'),
        ('{"format": 1}', 'no "processes"'),
        ('{"format": 2, "processes": 7}', "format 2, which is newer"),
        ('{"format": 2, "ranks": 7}', "format 2, which is newer"),
        ('{"format": 1, "processes": [], "schemes": {"size": {"sub_bits": 1}}}', "bucket schemes"),
        ('{"format": 1, "processes": [], "start_time": 1e20}', "damaged at start_time"),
        ('{"format": 1, "processes": {}}', "damaged at processes"),
        ('{"a":' * 100_000, "nested too deeply"),
        (MINIMAL.replace('"calls": 10', '"calls": "10"'), "at processes[0].functions[0].calls: expected int"),
        (MINIMAL.replace('"calls": 10', '"calls": -1'), "at processes[0].functions[0].calls: expected int >= 0"),
        (MINIMAL.replace('"calls": 10', '"calls": NaN'), "invalid JSON"),
        (MINIMAL.replace('"calls": 10', f'"calls": {10**400}'), "more than 40 digits"),
        (MINIMAL.replace('"calls": 10', '"latency": [[999, 1]]'), "functions[0].latency[0][0]"),
        (MINIMAL.replace('"lib": "mpi",', ""), "at processes[0].functions[0]: object missing required field lib"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "bad.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BadProfile) as caught:
        read(path)
    assert cause in caught.value.cause
    assert caught.value.cause.startswith(str(path))


def test_too_much_input_is_refused_unread(tmp_path):
    path = tmp_path / "huge.json"
    path.write_text("{")
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(BadProfile, match="limit of 512 MiB"):
        read(path)
    with pytest.raises(BadProfile, match="not an ebpf-trace profile"):
        read("/dev/zero")


def test_what_may_be_unknown_may_be_left_out():
    keys = {"peers": [{"lib": "mpi", "calls": 2}], "in_flight": [{"name": "MPI_Recv", "lib": None}], "comm": None}
    (only,) = from_json(json.dumps({"format": 1, "start_time": None, "processes": [keys]})).processes
    assert (only.pid, only.comm, only.peers[0].rank, only.peers[0].bytes) == (None, "?", None, None)
    assert (only.in_flight[0].lib, only.in_flight[0].age_ns) == ("mpi", None)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match=r"cannot read .*gone\.json: No such file"):
        read(tmp_path / "gone.json")


def test_escape_codes_and_undecodable_bytes_become_text():
    back = from_json(
        to_json(profile(process(0, comm="\x1b[2J", labels={"\n": "\a"}), target="./app \udcff " + "7" * 99))
    )
    assert (back.processes[0].comm, back.processes[0].labels) == ("\\x1b[2J", {"\\n": "\\x07"})
    assert back.target == "./app \\udcff " + "7" * 99
