"""Telling from the size of a process's libraries whether it may have unmapped one."""

import mmap
import os

from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.tracing.follow.inspection import Inspection
from ebpf_trace.tracing.follow.selected_process import SelectedProcess

PAGE_KB = mmap.PAGESIZE // 1024


def answers(listed_kb, *sizes_kb):
    process = SelectedProcess(ProcessHandle(os.getpid()), inspection=Inspection(library_kb=listed_kb))
    return list(map(process.may_have_unmapped, sizes_kb))


def test_the_kernels_own_page_is_no_unmapping_and_hides_no_later_one():
    assert answers(100, 100, 100 + PAGE_KB, 100 + PAGE_KB, 100) == [False, False, False, True]


def test_any_other_change_may_be_one():
    assert answers(100, 100 - PAGE_KB, 100 + 2 * PAGE_KB) + answers(None, 100) == [True] * 3
