import pytest

from ebpf_trace.analysis.compare import compare, run_of
from ebpf_trace.profile.file import from_json
from ebpf_trace.profile.model import Library
from ebpf_trace.views.diff import to_text
from tests.profile.made_up import process, profile, row
from tests.profile.test_file import MINIMAL


def job(*extra, steps=100, seconds=10, reduce=2, send=1, sends=None, ranks=2, **fields):
    rows = (row("MPI_Allreduce", reduce, steps), row("MPI_Send", send, sends or 4 * steps), *extra)
    return run_of(profile(*(process(rank, *rows, seconds=seconds, **fields) for rank in range(ranks))))


@pytest.mark.parametrize(
    ("after", "worse"),
    [
        pytest.param(job(), [], id="the same"),
        pytest.param(job(steps=300, seconds=30, reduce=6, send=3), [], id="a longer window"),
        pytest.param(job(ranks=8), [], id="more ranks"),
        pytest.param(job(row("MPI_Init", 5, 1), seconds=15), [], id="a slower start"),
        pytest.param(job(seconds=5), [], id="faster compute, so a larger share of MPI"),
        pytest.param(job(steps=200, reduce=4, send=2), [], id="the same in an equal window"),
        pytest.param(job(reduce=1), [], id="faster MPI"),
        pytest.param(job(sends=40, send=0.2), [], id="batched sends"),
        pytest.param(job(row("MPI_Bcast", 0.05)), [], id="a new call that costs little"),
        pytest.param(job(seconds=12, reduce=4), ["communication", "all", "MPI_Allreduce"], id="slower MPI"),
        pytest.param(job(seconds=15), ["all"], id="slower compute"),
        pytest.param(job(steps=50, reduce=1, send=0.5), ["all"], id="fewer steps in an equal window"),
        pytest.param(job(sends=4000, send=3), ["communication", "MPI_Send"], id="more sends"),
        pytest.param(job(row("MPI_Bcast", 1)), ["communication", "MPI_Bcast"], id="a new call that costs much"),
    ],
)
def test_regressions(after, worse):
    assert [change.name for change in compare(job(), after).regressions(0.1)] == worse


def test_the_text_goes_from_the_answer_to_functions_hosts_and_libraries():
    before = job(host="old", libraries=(Library("mpi", "/a/libmpi.so", "4.1"),))
    polls = row("MPI_Test", 0.01, category="poll", sampled=True, exact=False, estimated_ns=10**9, estimated_calls=9000)
    after = job(polls, seconds=13, reduce=4, host="new", libraries=(Library("mpi", "/b/libmpi.so", "5.0"),))
    text = to_text(compare(before, after))
    assert text.startswith(
        "The same work takes 30% more time. Communication was 30.0% and is 46.2% of the time. "
        "MPI_Allreduce changed most (+100.0%).\n"
    )
    parts = ["compute", "MPI_Test ~", "~ sampled", "not used", "before: 4.1 (/a/libmpi.so)", "after:  5.0"]
    assert sorted(parts, key=text.index) == parts


def test_profiles_without_windows_are_compared_unscaled_and_say_so():
    slower = MINIMAL.replace('"total_ns": 9000, "self_ns": 9000', '"total_ns": 18000, "self_ns": 18000')
    comparison = compare(run_of(from_json(MINIMAL)), run_of(from_json(slower)))
    assert "MPI_Send" in [change.name for change in comparison.regressions(0.5)]
    assert "+100.0%" in to_text(comparison)
