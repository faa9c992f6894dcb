import os
import platform
from types import SimpleNamespace

import pytest

from ebpf_trace.catalog.load import Catalog
from ebpf_trace.linux.registers import PRESERVED
from ebpf_trace.process.stacks.modules import Module
from ebpf_trace.stuck.argument_copies import holdings
from ebpf_trace.stuck.holdings import Copy

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The program is x86-64 assembly.")


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        ("register_and_slot", {"rbx": Copy(0, 8), -16: Copy(1, 4)}),
        ("on_one_path", {"rbp": Copy(1, 8)}),
        ("changed", {}),
        ("past_a_dead_end", {"rbx": Copy(0, 8)}),
        ("from_the_stack", {"r12": Copy(6, 8)}),
    ],
)
def test_a_copy_counts_only_if_every_path_keeps_it(build, function, kept):
    with open(build("keeps_arguments.s", "-shared", compiler="gcc"), "rb") as file:
        file_double = SimpleNamespace(fd=file.fileno(), name=os.path.basename(file.name))
        module = Module(file_double, Catalog(()))
        calls = holdings(module, module.elf.c_functions[function].address).calls
    own = (
        each for each in calls[max(calls)].items() if each[0] in PRESERVED or (isinstance(each[0], int) and each[0] < 0)
    )
    assert {place: held for place, held in own if isinstance(held, Copy)} == kept
