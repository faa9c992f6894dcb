"""The structures that we pass to the kernel have the layouts of the kernel's own headers."""

import subprocess

import pytest

from ebpf_trace.kernel import bpf_attr
from ebpf_trace.linux import perf

pytestmark = pytest.mark.standard

BPF = "union bpf_attr"
# Debian 12's headers predate uprobe_multi, whose layout every tracing test on Linux 6.6 or later depends on.
IN_C = {
    bpf_attr.MapCreate: (BPF, ""),
    bpf_attr.MapLookup: (BPF, ""),
    bpf_attr.MapChange: (BPF, ""),
    bpf_attr.MapBatch: (BPF, "batch."),
    bpf_attr.ProgramLoad: (BPF, ""),
    bpf_attr.ProgramRun: (BPF, "test."),
    bpf_attr.RawTracepoint: (BPF, "raw_tracepoint."),
    bpf_attr.IterCreate: (BPF, "iter_create."),
    bpf_attr.BtfLoad: (BPF, ""),
    bpf_attr.PerfEventLink: (BPF, "link_create."),
    perf.Attributes: ("struct perf_event_attr", ""),
}
RENAMED = {"link_create.bpf_cookie": "link_create.perf_event.bpf_cookie"}
BIT_FIELDS = {(perf.Attributes, "flags")}


@pytest.mark.parametrize("ours", IN_C, ids=lambda each: each.__name__)
def test_each_field_has_the_headers_offset_and_size(ours):
    theirs, prefix = IN_C[ours]
    lines = ["#include <stddef.h>", "#include <linux/bpf.h>", "#include <linux/perf_event.h>", f"{theirs} value;"]
    for name, _ in ours._fields_:
        if (ours, name) not in BIT_FIELDS:
            field, path = getattr(ours, name), RENAMED.get(prefix + name, prefix + name)
            same = f"offsetof({theirs}, {path}) == {field.offset} && sizeof value.{path} == {field.size}"
            lines.append(f'_Static_assert({same}, "{name}");')
    result = subprocess.run(
        ["gcc", "-fsyntax-only", "-xc", "-"], input="\n".join(lines), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
