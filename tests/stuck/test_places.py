"""Which of a thread's places go together, on made-up evidence."""

from types import SimpleNamespace

import pytest

from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.profile.stacks import Frame
from ebpf_trace.stuck.places import Places
from ebpf_trace.stuck.verdict import Evidence, Verdict


@pytest.mark.parametrize(("state", "line", "inside"), [("hung", 27, ("MPI_Barrier",)), ("slow", None, ())])
def test_a_call_gets_a_python_line_only_if_the_thread_stayed_in_it(state, line, inside):
    frames = (Frame("epoch", "train.py", "train.py", 27, own=True, python=True),)
    api = SimpleNamespace(name="MPI_Barrier")
    thread = None, Evidence(1, python=[PythonThread(frames)]), Verdict(1, state, api=api)
    site, stack = Places([]).site(thread), Places([]).stack(thread, "main", is_quiet=False)
    assert (site and site.line, stack.inside, stack.frames[-1].line) == (line, inside, 27)
