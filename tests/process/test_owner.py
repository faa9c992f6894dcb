import os
import tomllib
from pathlib import Path

import pytest

from ebpf_trace.process.owner import identify, owner_of
from ebpf_trace.process.schedulers import parse_job_id

LAYOUTS = tomllib.loads(Path(__file__).with_name("cgroups.toml").read_text())
USER = 54321


def paths(layout):
    return [line.split(":", 2)[2] for line in LAYOUTS[layout]["text"].splitlines()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout, tmp_path):
    owner = identify(USER, paths(layout), {}, pod_logs=tmp_path)
    assert (owner.job, owner.pod) == (LAYOUTS[layout].get("job"), LAYOUTS[layout].get("pod"))
    assert owner.verified == (owner.job is not None)


def test_the_cgroup_beats_the_environment():
    owner = identify(0, paths("slurm-v2"), {"SLURM_JOB_ID": "1"})
    assert owner.labels == {"slurm_job": "4711", "user": "root"}


def test_an_opaque_id_gives_way_to_the_number():
    by_stepd = identify(USER, paths("slurm-v2-opaque-id"), {"SLURM_JOB_ID": "1"}, stepd_job="4711")
    by_environment = identify(USER, paths("slurm-v2-opaque-id"), {"SLURM_JOB_ID": "1"})
    assert (by_stepd.job, by_stepd.verified, by_stepd.sluid) == ("4711", True, "s5K1KKYAYG5D00")
    assert (by_environment.job, by_environment.verified) == ("1", False)


@pytest.mark.parametrize("forged", ["", "0", "012", "-1", "12\n", "../../etc", '1"} or vector(1)', "\u0661", "9" * 11])
def test_a_job_id_from_the_environment_is_validated(forged):
    assert identify(USER, paths("login"), {"SLURM_JOB_ID": forged}).labels == {"user": str(USER)}


HET = {"SLURM_JOB_ID": "4710", "SLURM_HET_SIZE": "2"}
FLUX = {"FLUX_JOB_ID": "ƒDCB6RV", "FLUX_ENCLOSING_ID": "ƒD2e73NP", "FLUX_JOB_ID_PATH": "/ƒD2e73NP/ƒDCB6RV"}


@pytest.mark.parametrize(
    ("layout", "environ", "job", "others"),
    [
        ("slurm-v2", HET, "4710", {"4711"}),
        ("slurm-v2", HET | {"SLURM_JOB_ID": "4709"}, "4711", set()),
        ("slurm-v2", {"SLURM_JOB_ID": "4710"}, "4711", set()),
        (
            "slurm-v2",
            HET | {"SLURM_JOB_ID": "9", "SLURM_JOB_ID_HET_GROUP_0": "9", "SLURM_JOB_ID_HET_GROUP_1": "4711"},
            "9",
            {"4711"},
        ),
        ("login", {"PBS_JOBID": "0.pbs01"}, "0", set()),
        ("pbs-v2", {"PBS_JOBID": "4711[0].pbs01"}, "4711-0", {"4711"}),
        ("pbs-v2", {"PBS_JOBID": "12.pbs01"}, "4711", set()),
        ("login", {"LSB_JOBID": "12", "LSB_JOBINDEX": "0"}, "12", set()),
        ("lsf", {"LSB_JOBID": "4711", "LSB_JOBINDEX": "3"}, "4711-3", {"4711"}),
        ("lsf", {"SLURM_JOB_ID": "1"}, "4711", {"1"}),
        ("login", FLUX, "fD2e73NP", {"fDCB6RV"}),
        ("login", {"FLUX_ENCLOSING_ID": "fD2e73NP"}, "fD2e73NP", set()),
        ("slurm-v2", FLUX, "4711", {"fD2e73NP", "fDCB6RV"}),
    ],
)
def test_a_job_and_the_other_ids_that_select_it(layout, environ, job, others):
    owner = identify(USER, paths(layout), environ)
    assert (owner.labels["slurm_job"], owner.ids - {job}) == (job, others)
    assert owner.verified == (job == LAYOUTS[layout].get("job"))


def test_a_cgroup_that_the_flux_account_made_proves_a_job(monkeypatch):
    monkeypatch.setattr("ebpf_trace.process.owner._user_name", {0: "flux", USER: "ann"}.get)
    owner = identify(USER, paths("flux-forged-by-another-account"), {})
    assert (owner.job, owner.verified) == ("fTE9HHdZvi3", True)


def test_an_id_is_typed_as_its_scheduler_prints_it():
    good = {"12.pbs01": "12", "12[3]": "12-3", "12[3].pbs.example.org": "12-3", "12-3": "12-3", "ƒD2e7": "fD2e7"}
    assert {typed: parse_job_id(typed) for typed in good} == good
    assert not any(map(parse_job_id, ["12.0", "12_3", "12[]", "12.a/../b", "f", "f0", "12\n"]))


@pytest.mark.parametrize(("name", "job"), [("FLUX_JOB_ID", "fD2e73NP"), ("PBS_JOBID", "12.head"), ("LSB_JOBID", "12")])
def test_a_pod_keeps_its_labels_with_a_scheduler_inside(name, job, tmp_path):
    assert "slurm_job" in identify(0, [], {name: job}).labels
    environ = {name: job, "HOSTNAME": "flux-0"}
    assert identify(0, paths("pod-v2-systemd"), environ, pod_logs=tmp_path).labels == {"pod": "flux-0"}


def test_a_pod_is_named_by_the_kubelet_before_its_environment(tmp_path):
    environ = {"HOSTNAME": "claimed-0", "POD_NAMESPACE": "Not Valid"}
    assert identify(0, paths("pod-v2-systemd"), environ, pod_logs=tmp_path).labels == {"pod": "claimed-0"}
    (tmp_path / f"ml_trainer-0_{LAYOUTS['pod-v2-systemd']['pod']}").mkdir()
    labels = identify(0, paths("pod-v2-systemd"), environ, pod_logs=tmp_path).labels
    assert labels == {"pod": "trainer-0", "namespace": "ml"}


def test_a_real_process_claims_its_job(start):
    owner = owner_of(start(env={"SLURM_JOB_ID": "4711"}).target)
    assert (owner.job, owner.verified, owner.uid) == ("4711", False, os.getuid())


@pytest.mark.root
@pytest.mark.parametrize(("uid", "expected"), [(0, ("4711", True)), (USER, ("1", False))])
def test_only_roots_slurmstepd_is_believed(start, stepd_double, uid, expected):
    owner = owner_of(start(*stepd_double(4711), env={"SLURM_JOB_ID": "1"}, user=uid).target)
    assert (owner.job, owner.verified) == expected
