import io
import json
from decimal import Decimal

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import Call, Location
from ebpf_trace.views.timeline import Timeline

SITE = Location("/bin/app", 12, "exchange", "/src/halo.c", 17)
SEND = Call(7, 8, "mpi", "MPI_Send", 86_400_000_000_000_123, 1_005, SITE, {"bytes": 80, "peer": 1})


def test_a_call_is_a_slice_with_exact_times():
    timeline = Timeline(file := io.BytesIO())
    timeline.name_process(7, "rank 0")
    timeline.name_process(7, "rank 0")
    timeline.add([])
    timeline.add(iter([SEND]))
    timeline.close(1234)
    label, call, end = json.loads(file.getvalue(), parse_float=Decimal)
    assert label == {"ph": "M", "name": "process_name", "pid": 7, "args": {"name": "rank 0"}}
    assert call == {
        **{"ph": "X", "cat": "mpi", "name": "MPI_Send", "pid": 7, "tid": 8},
        **{"ts": Decimal("86400000000000.123"), "dur": Decimal("1.005")},
        "args": {"bytes": 80, "peer": 1, "site": "halo.c:17", "caller": "exchange"},
    }
    assert (end["name"], end["args"]["dropped"]) == ("ebpf-trace: 1 calls recorded, 1,234 dropped", 1234)


def test_a_file_that_was_never_closed_lacks_only_its_bracket(tmp_path):
    with open(tmp_path / "timeline.json", "wb") as file:
        Timeline(file).add([SEND, SEND])
        assert len(json.loads((tmp_path / "timeline.json").read_bytes() + b"]")) == 2


def test_names_stay_text():
    timeline = Timeline(file := io.BytesIO())
    timeline.add([Call(1, 1, "user", '"}]\n\x1b\udcffé', 0, 1, None, {"kernel": "a\x07"})])
    timeline.close(0)
    call, _ = json.loads(file.getvalue())
    assert (call["name"], call["args"]) == ('"}]\\n\\x1b\\udcffé', {"kernel": "a\\x07"})


def test_a_full_disk_is_named_at_the_end():
    with open("/dev/full", "wb", buffering=0) as file:
        timeline = Timeline(file)
        timeline.add([SEND])
        with pytest.raises(TraceError, match="No space left"):
            timeline.close(0)
