"""Merges the stacks of a job's ranks into one tree. Where they part, the largest branch comes first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ebpf_trace.analysis import words
from ebpf_trace.analysis.own_code import WAITING, named
from ebpf_trace.profile.model import Process, ThreadStack

_TITLES = {"main": "Stacks of", "thread": "Other threads of", "child": "Child processes of"}
_MOST_BRANCHES = 8
_MOST_FRAMES = 64


@dataclass(slots=True)
class _Node:
    processes: dict[int, Process] = field(default_factory=dict)
    """Those that have a stack through it, by their place in the job."""
    branches: dict[str, "_Node"] = field(default_factory=dict)


def lines(processes: Sequence[Process]) -> list[str]:
    """A tree for the main threads, one for the other threads, and one for child processes. Empty trees are left out."""
    roots = {role: _Node() for role in _TITLES}
    for number, process in enumerate(processes):
        for stack in process.thread_stacks:
            if (node := roots.get(stack.role)) and (path := _path(stack)):
                node.processes[number] = process
                for label in path:
                    node = node.branches.get(label) or node.branches.setdefault(label, _Node())
                    node.processes[number] = process
    found = []
    for role, root in roots.items():
        if root.branches:
            found += [f"{_TITLES[role]} {_who(root)}:", *_below(root, "  ")]
    return found


def _path(stack: ThreadStack) -> list[str]:
    """A recursion is one frame, so that ranks at different depths of it stay together."""
    labels = [label for label, _ in groupby(map(named, stack.frames[-_MOST_FRAMES:]))]
    last = [" ... ".join(dict.fromkeys(stack.inside)), WAITING.get(stack.waits_for)]
    return [*labels, *filter(None, [", ".join(filter(None, last))])]


def _who(node: _Node) -> str:
    return words.who(list(node.processes.values()))


def _below(node: _Node, indent: str) -> Iterator[str]:
    """Only a fork indents, and only a branch that has fewer ranks than its parent names them."""
    branches = sorted(node.branches.items(), key=lambda each: (-len(each[1].processes), min(each[1].processes)))
    if (left_out := len(branches) - _MOST_BRANCHES + 1) > 1:
        middle = _Node(
            {key: each for _, branch in branches[1 : 1 + left_out] for key, each in branch.processes.items()}
        )
        branches[1 : 1 + left_out] = [(f"{left_out:,} other places", middle)]
    for number, (label, branch) in enumerate(branches, 1):
        first, rest = ("", "") if len(branches) == 1 else ("└─ ", "   ") if number == len(branches) else ("├─ ", "│  ")
        yield indent + first + label + (f"  [{_who(branch)}]" if len(branch.processes) < len(node.processes) else "")
        yield from _below(branch, indent + rest)
