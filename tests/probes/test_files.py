"""Probe files as people type and save them."""

import subprocess
from pathlib import Path

import pytest

from ebpf_trace.catalog.load import load
from ebpf_trace.catalog.names import FileNames, Names
from ebpf_trace.catalog.own import with_own
from ebpf_trace.catalog.value import Value
from ebpf_trace.errors import UsageError
from ebpf_trace.kernel.compiler import all_readers
from tests.harness import EBPF_TRACE

TABLE = Path(__file__).with_name("table.gfl").read_text()
TOML = 'files = "libstore"\n\n[[rule]]\nnames = [\n  "put",\n  "get",\n]\nvalue = "arg2"\ntype = "unsigned int"\n'
HABITS = {
    "bom": lambda text: ("\ufeff" + text).encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace(" ", "\t").replace("|", "\t|\t").encode(),
    "pasted": lambda text: text.replace(" ", "\xa0").encode(),
    "spaces": lambda text: text.replace("\n", "  \n ").replace("|", " | ").replace('"p', '" p').encode(),
    "blank-lines": lambda text: ("\n \n" + text.replace("\n", "\n\n\t\n")).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "latin-1-comment": lambda text: ("# Fl\xf3rez\n" + text).encode("latin-1"),
}


def read(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return with_own(load(), [str(folder / name)], [])


def meaning(catalog):
    return [spec.describe(name) for spec in catalog.requests for name in spec.functions.patterns]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize(("name", "text"), [("f.gfl", TABLE), ("f.toml", TOML), ("table", TABLE)], ids=range(3))
def test_how_a_file_is_saved_changes_nothing(tmp_path, name, text, habit):
    clean = meaning(read(tmp_path, name, text))
    assert len(clean) >= 2 and meaning(read(tmp_path, name, HABITS[habit](text))) == clean


def test_what_a_table_means(tmp_path):
    line = "LIBX|int|f|9|double scale,int (*each)(int, int),int ranges[][3],const long *n|scale,each,ranges,n|*n|\n"
    apis = {api.name: api for api in meaning(read(tmp_path, "f.gfl", TABLE + line))}
    assert {name: (api.lib, api.group, api.value) for name, api in apis.items() if api.value} == {
        "MPI_Send": ("mpi", "code 1", Value("argument", 2, 4, True)),
        "MPI_Recv": ("mpi", "code 1", Value("argument", 2, 4, True)),
        "MPI_Alltoallv": ("mpi", None, Value("pointee", 2, 4, True)),
        "chdir": ("libc", None, Value("strlen", 1, steady=True)),
        "getppid": ("libc", None, Value("pid")),
        "f": ("x", None, Value("pointee", 3, 8, True, steady=True)),
    }


def test_a_rule_adds_the_functions_that_it_names_outright(tmp_path):
    catalog = read(tmp_path, "f.toml", 'functions = "p*"\n' + TOML + '[[rule]]\nnames = "*"\ncategory = "io"\n')
    found = catalog.recognise(["put", "peek", "get", "other"], [], "libstore.so.1")
    assert {name: api.category for name, api in found.items()} == dict.fromkeys(["put", "peek", "get"], "io")


def test_a_files_text_has_no_way_to_the_compiler(tmp_path):
    """All that a run tells the compiler is which of our own readers to include."""
    assert read(tmp_path, "f.gfl", TABLE).readers <= set(all_readers())
    with pytest.raises(UsageError, match="line 10: unknown key"):
        read(tmp_path, "f.toml", TOML + 'read."../tracer" = {}\n')


def test_a_parameter_out_of_reach_is_said_and_the_function_is_still_traced(tmp_path):
    lines = ["double|exp|1|double x|x|x", "struct big|make|2|int n|n|n", "int|scale|3|real_t x,int n|x,n|n"]
    catalog = read(tmp_path, "f.gfl", "".join(f"LIBMATH|{line}|\n" for line in lines))
    assert [bool(api.value) for api in meaning(catalog)] == [False, False, True]
    words = ["line 1: exp is traced, but x is not logged", "hidden first argument", "assumption that real_t"]
    assert all(map(str.__contains__, catalog.notes, words)) and len(catalog.notes) == 3
    assert not read(tmp_path, "f.gfl", TABLE).notes


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("f.gfl", "#\n\nLIBC|int|close|1|int fd|fd|\n", "line 3: it has 6 fields"),
        ("f.gfl", "\nLIBC|int|close|one|int fd|fd|-1|\n", "line 2: the code 'one'"),
        ("f.gfl", "LIBC|int|close|1|int fd|fd|fdd|\n", "line 1: it logs fdd"),
        ("f.gfl", "LIBC|int|close|1|int fd|fd|*fd|\n", "line 1: fd is not declared as a pointer"),
        ("f.gfl", "LIBC|int|close|1|int fd|fd|fd; system(1)|\n", "line 1: it cannot log"),
        ("f.gfl", "LIBC|int|f|1|int a|a|a|\nLIBC|int|f|1|int a|a|-1|\n", "line 2: f is on line 1 too"),
        ("f.gfl", "# nothing\n", "names no function"),
        ("f.toml", TOML + '\n[[rule]]\nnames = "f"\ncatgory = "io"\n', "line 13: unknown key 'catgory'"),
        ("f.toml", TOML + '[[rule]]\nnames = "f"\n\ntype = "int"\nvalue = "x"\n', "line 14: value cannot be"),
        ("f.toml", TOML.replace('"get"', '"get{"'), "line 6: the pattern 'get{'"),
        ("f.toml", TOML.replace("unsigned int", "double"), "line 9: 'double' is not known"),
        ("f.toml", TOML.replace('type = "unsigned int"', ""), "line 8: the type of arg2 is missing"),
        ("f.toml", TOML.replace('"arg2"', "arg2"), "line 8"),
        ("f.toml", 'files = "x"\nfunctions = ["f",\n', "line 2"),
        ("f.toml", 'functions = "f"\n', "does not say where"),
        ("f.toml", TOML.encode("utf-16"), "not UTF-8"),
        ("f.toml", "#" * (2 << 20), "over the limit"),
        ("f.gfl", "".join(f"LIBC|int|f{n}|{n}|void| |-1|\n" for n in range(9000)), "more than 8,192 functions"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_mistake_is_reported_with_its_line(tmp_path, name, text, words):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, name, text)
    assert words in raised.value.cause


@pytest.mark.parametrize("typed", ["solve", ":solve", "lib:", "a::b", "lib:f{"])
def test_a_bad_one_line_probe_is_a_usage_error(typed):
    done = subprocess.run([EBPF_TRACE, "list", "--probe", typed], capture_output=True, text=True)
    assert done.returncode == 2 and "Write it as" in done.stderr


def test_a_mistake_keeps_the_command_from_running(tmp_path):
    (tmp_path / "f.gfl").write_text("LIBC|int|close|\n")
    line = [EBPF_TRACE, "--probes", tmp_path / "f.gfl", "--", "touch", tmp_path / "ran"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 2 and "line 1" in done.stderr and not (tmp_path / "ran").exists()


@pytest.mark.kernel
def test_a_file_may_come_through_a_pipe():
    line = f"{EBPF_TRACE} --probes <(echo 'LIBC|int|chdir|1|const char *p|p|strlen(p)|') -- env -C /tmp true"
    done = subprocess.run(["bash", "-c", line + "; exit $?"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 to 4: 1" in done.stderr


def test_names_as_people_type_them():
    for typed in ("fftw3", "libfftw3", "libfftw3.so", "libfftw3.so.3", "libfftw*"):
        assert "libfftw3.so.3.6.10" in FileNames([typed])
    assert "libfftw3-1a2b3c.so.3" in FileNames(["fftw3"]) and "libfftw3f.so.3" not in FileNames(["fftw3"])
    assert "a{b, c" in FileNames(["/no where/a{b, c"])
    for typed in ("ns::f", "ns::f<int>", "ns::f<int>(int, long)", "ns::*"):
        assert "void ns::f<int>(int, long)" in Names([typed])
    assert "ns::f()::{lambda()#1}::operator()() const" not in Names(["ns::f"]) and "solve_" in Names(["solve"])


@pytest.mark.parametrize(
    ("text", "file", "lib"),
    [
        ('files = "libtorch"', "libtorch_cpu.so", "torch-own"),
        ('name = "torch"\nfiles = "libtorch_cpu"', "libtorch_cpu.so", "torch-own"),
        ('files = "libtorch_cpu"', "libtorch_cpu.so", "torch_cpu"),
        ('files = "libgloo"', "libgloo.so.0", "gloo"),
        ('name = "c10d"\nfiles = "libtorch_cpu"', "libtorch_cpu.so", "c10d"),
    ],
)
def test_a_function_of_a_framework_does_not_get_the_role_of_its_collectives(tmp_path, text, file, lib):
    path = tmp_path / "own.toml"
    path.write_text(f'{text}\nfunctions = "addmm"\n')
    catalog = with_own(load(), [str(path)], [])
    assert catalog.recognise({"addmm"}, (), file)["addmm"].lib == lib
    assert not catalog.specs[lib].roles
