"""What the kernel's announcement of a mapping does to a known address space."""

import os

from ebpf_trace.linux.maps import NO_FILE, Mapping
from ebpf_trace.process.address_space import AddressSpace, Code
from ebpf_trace.process.files import MappedFile


def opened(name):
    return MappedFile(os.memfd_create(name), NO_FILE, name)


def code(file, start, end, offset):
    return Code(Mapping(start, end, offset, True, NO_FILE, file.path), file)


def test_a_page_that_is_patched_leaves_the_rest_of_its_file_known():
    libc = opened("libc")
    space = AddressSpace([code(libc, 0x10000, 0x20000, 0x1000)]).with_code(code(libc, 0x14000, 0x15000, 0x5000))
    assert [space.at(at).offset_of(at) for at in (0x10000, 0x14008, 0x1FFFF)] == [0x1000, 0x5008, 0x10FFF]


def test_a_file_that_is_loaded_over_another_or_over_itself_replaces_all_of_it():
    old, new = opened("old"), opened("new")
    space = AddressSpace([code(old, 0x10000, 0x20000, 0x1000)])
    for later in (code(new, 0x14000, 0x15000, 0x5000), code(old, 0x14000, 0x24000, 0x1000)):
        assert list(space.with_code(later)) == [later]
