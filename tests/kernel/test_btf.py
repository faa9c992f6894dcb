"""Field offsets from BTF that clang wrote. The tracing tests check those from the running kernel's."""

import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from ebpf_trace.kernel.btf import BadBtf, field_offsets

pytestmark = pytest.mark.standard

SOURCE = """
enum colour { RED, GREEN };
struct declared;
struct before { enum colour colour; float weight; struct declared *other; int (*call)(int, long); } before;
union decoy { long next; } decoy;
struct node { char tag[24]; unsigned bits : 3; long next_but_one; struct node *next; } node;
struct task { long first; struct { long padding[5]; union { long leader; char byte; }; }; long last; } task;
int function(int argument) { return argument; }
"""


@pytest.fixture(scope="module")
def btf(tmp_path_factory):
    path = tmp_path_factory.mktemp("btf") / "types.o"
    subprocess.run(["clang", "-target", "bpf", "-g", "-c", "-xc", "-", "-o", path], input=SOURCE.encode(), check=True)
    with path.open("rb") as file:
        return ELFFile(file).get_section_by_name(".BTF").data()


def test_finds_fields_also_inside_nameless_members(btf):
    offsets = {("task", "last"): 56, ("task", "leader"): 48, ("node", "next"): 40, ("before", "call"): 16}
    assert field_offsets(btf, offsets) == list(offsets.values())


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (("node", "nex"), "has no field nex"),
        (("absent", "next"), "does not describe struct absent"),
        (("declared", "next"), "does not describe struct declared"),
        (("decoy", "next"), "does not describe struct decoy"),
    ],
)
def test_names_what_is_missing(btf, field, words):
    with pytest.raises(BadBtf, match=words):
        field_offsets(btf, [field])


def test_a_field_is_found_under_any_of_its_names(btf):
    assert field_offsets(btf, [("task", "newest|last|oldest")]) == [56]


def test_refuses_what_is_truncated_or_is_not_btf(btf):
    for size in range(len(btf)):
        with pytest.raises(BadBtf):
            field_offsets(btf[:size], [("task", "leader")])
    with pytest.raises(BadBtf, match="not BTF"):
        field_offsets(bytes(len(btf)), [("task", "leader")])
