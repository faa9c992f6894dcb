"""Libraries are told apart by role, so a new GPU runtime needs a catalog file and no code."""

import json
import pickle
import shutil
import subprocess
import sysconfig
import venv

import msgspec
import pytest

from ebpf_trace import PROBES
from ebpf_trace.catalog.load import built_in, load
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.own import with_own
from ebpf_trace.catalog.parse import parse_library, read_library
from ebpf_trace.catalog.roles import PARALLEL, Role, library_by_prefix, with_role
from ebpf_trace.errors import UsageError
from ebpf_trace.profile.file import to_json
from tests.profile.made_up import call, process, profile, row

ZED = """
name = "zed"
roles = ["gpu_runtime"]
prefix = "zed[A-Z]"
default = true
defines = "zedAlloc"

[gpu]
platform = "Zed"
allocations = "zedAlloc"
releases = "zedRelease"
copies = "zedMove"
expected_to_fail = "zedCanDo"

[[rule]]
names = "zed*"
errors = "nonzero"

[[rule]]
names = "zedMove"
category = "copy"
sized = true
read.size = { count = 1 }

[error_names]
2 = "ZED_ON_FIRE"
"""


@pytest.fixture
def python_with_zed(tmp_path):
    """Runs Python on a copy of the source whose only change is one more catalog file."""
    for package in ("ebpf_trace", "dashboards"):
        shutil.copytree(PROBES.parent.parent / package, tmp_path / package)
    (tmp_path / "ebpf_trace/probes/catalog/zed.toml").write_text(ZED)
    # The tracer's own process runs isolated, so only an environment of its own makes it import the copy.
    venv.create(tmp_path / "venv", symlinks=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "copy.pth").write_text(f"{tmp_path}\n{sysconfig.get_path('purelib')}\n")
    python = tmp_path / "venv/bin/python"
    return lambda *arguments: subprocess.check_output([python, *arguments], cwd=tmp_path, text=True)


@pytest.mark.kernel
def test_a_new_gpu_runtime_is_traced_and_judged(build, python_with_zed, tmp_path):
    runtime = build("zed_runtime_double.c", "-shared", "-fPIC")
    program = build("zed_runtime_double.c", "-DPROGRAM", runtime)
    python_with_zed("-m", "ebpf_trace", "--exact", "-o", "zed.json", "--", program)
    findings = {each["kind"]: each["text"] for each in json.loads((tmp_path / "zed.json").read_text())["findings"]}
    assert findings.keys() == {"cuda_errors", "cuda_churn", "cuda_tiny_copies"}
    assert findings["cuda_errors"].startswith("Zed calls fail")
    assert findings["cuda_errors"].endswith(": zedRun 3 times with ZED_ON_FIRE.")
    assert "600 buffers are allocated by zedAlloc" in findings["cuda_churn"]
    assert "600 of 600" in findings["cuda_tiny_copies"]


@pytest.mark.parametrize(
    ("contents", "kinds"),
    [
        pytest.param([row("zedRun", 0.01, category="launch", lib="zed")], ["gpu_starved"], id="starved"),
        pytest.param([call("zedWait", 70, "sync", lib="")], ["stuck"], id="stuck, with no library named"),
        pytest.param([call("zedWait", 50, "sync", lib="zed")], [], id="a GPU may take long"),
    ],
)
def test_a_stored_profile_of_a_new_gpu_runtime_is_judged(python_with_zed, tmp_path, contents, kinds):
    (tmp_path / "zed.json").write_text(to_json(profile(process(None, *contents, seconds=100))))
    report = json.loads(python_with_zed("-m", "ebpf_trace", "report", "--format", "json", "zed.json"))
    assert [finding["kind"] for finding in report["findings"]] == kinds


def test_the_generated_alerts_and_dashboard_take_in_a_new_gpu_runtime(python_with_zed, tmp_path):
    python_with_zed("-m", "dashboards")
    alerts = (tmp_path / "dashboards/rules/alerts.yml").read_text()
    assert "|shmem|torch|zed" in alerts and "|cudart|hip|zed" in alerts and "|zedCanDo" in alerts
    assert "|cudart|hip|zed" in (tmp_path / "dashboards/grafana/ebpf-trace-cuda.json").read_text()


@pytest.mark.parametrize("role", Role)
def test_the_query_by_name_agrees_with_the_loaded_catalog(role):
    assert with_role(role) == load([library.name for library in built_in()]).with_role(role) != set()


def test_a_catalog_answers_only_for_its_own_libraries():
    catalog = with_own(load(["mpi,libc"], regions=True, pauses=True), [], ["omp:GOMP_barrier", "libfoo:foo"])
    assert catalog.with_role(*PARALLEL) == {"mpi", "omp"}
    assert catalog.with_role(Role.MARKERS) == {"regions", "pauses"}
    assert (catalog.with_plugin("mca_pml_ob1.so"), catalog.with_plugin("libfoo.so")) == (["mpi"], [])


def test_a_function_is_placed_by_its_prefix():
    libs = {"PMPI_Send": "mpi", "cuInit": "cuda", "cudaFree": "cudart", "GOMP_barrier": "omp", "curl_init": None}
    assert {name: library_by_prefix(name) for name in libs} == libs


@pytest.mark.parametrize(
    ("text", "own", "words"),
    [
        (ZED.replace("gpu_runtime", "gpu_runtim"), False, "line 3: there is no role 'gpu_runtim'"),
        (ZED.replace('platform = "Zed"', ""), False, "line 8: platform is missing"),
        (ZED, True, "line 3: unknown key 'roles'"),
    ],
)
def test_a_mistake_names_its_line(text, own, words):
    with pytest.raises(UsageError, match=words):
        parse_library(text, "zed.toml", own)


def test_a_catalog_file_is_named_after_its_library(tmp_path):
    (tmp_path / "other.toml").write_text(ZED)
    with pytest.raises(UsageError, match="describes the library zed"):
        read_library(tmp_path / "other.toml")


def test_a_catalog_and_its_answers_cross_a_process_boundary():
    catalog = with_own(load(["mpi"]), [], ["mpi:MPI_Send", "omp:GOMP_barrier", "libfoo:foo"])
    file = ({"PMPI_Send", "PMPI_Allreduce", "GOMP_barrier", "foo"}, (), "libfoo.so")
    found = pickle.loads(pickle.dumps(catalog)).recognise(*file)
    assert found == catalog.recognise(*file) and len(found) == 4
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=dict[str, Api]) == found
