import pytest

from ebpf_trace.profile.labels import LAUNCH_ID, labels_of
from tests.profile.made_up import process

ANN = {"user": "ann"}


def test_the_ranks_of_a_launch_share_a_label_on_every_node():
    first, second, other = (
        labels_of(process(rank, host=host, launch=launch, labels=ANN))
        for rank, host, launch in [(0, "a", "1234"), (1, "b", "1234"), (0, "a", "1235")]
    )
    # Exporters of different versions must agree on the value.
    assert first == second == {"user": "ann", "launch": "run-9be3e0a3"} != other


@pytest.mark.parametrize("launch", ['"} or up #', "../../etc", "\udcff\x1b[2J", "x" * 1000])
def test_the_value_is_safe_whatever_the_launcher_said(launch):
    assert LAUNCH_ID.fullmatch(labels_of(process(0, launch=launch, labels=ANN))["launch"])


@pytest.mark.parametrize(
    ("rank", "launch", "labels"),
    [(0, "7.0", {"slurm_job": "7", **ANN}), (0, "1", {"pod": "p", "namespace": "n"}), (None, "1", ANN), (0, None, ANN)],
    ids=["Slurm", "a pod", "no rank", "no launcher"],
)
def test_other_processes_keep_their_labels(rank, launch, labels):
    assert labels_of(process(rank, launch=launch, labels=labels)) == labels
