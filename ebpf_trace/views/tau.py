"""A profile as TAU's profile.N.C.T files, which ParaProf and Hatchet read."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from html import escape

from ebpf_trace.analysis.breakdown import own_ns
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.profile.sums import best_calls, best_ns, calls_are_bound, time_is_bound
from ebpf_trace.text import printable

ROOT = ".TAU application"
SIGNATURE = "<name>Written by</name><value>ebpf-trace</value>"
FILE_NAME = re.compile(r"profile\.\d+\.\d+\.\d+")

# TAU's tools give quotes, arrows, "[{file} {line}]", " C " and " [@] " in a name a special meaning.
_STRUCTURE = {'"': "'", "=>": "->", "[{": "[(", " C ": " C_", " [@] ": " @ "}


def to_files(profile: Profile) -> Iterator[tuple[str, str]]:
    """Yields each file's name and text.

    N is the rank in the first job. Other jobs, and processes with no rank, are numbered after that job's last rank.
    """
    shared = {
        "Run": profile.run_id,
        "Target": profile.target,
        "Coverage": coverage(profile),
        "Lost": ", ".join(f"{reason}={number}" for reason, number in profile.lost.items() if number),
    }
    first_node = 0
    for job in sorted(jobs_of(profile), key=lambda job: not job.ranks):
        processes = [process for process in job.processes if process.functions or process.regions]
        nodes = [index if process.rank is None else process.rank for index, process in enumerate(processes)]
        for node, process in zip(nodes, processes, strict=True):
            facts = {"Hostname": process.host or profile.host, "Job": job.name or process.job or profile.job}
            yield f"profile.{first_node + node}.0.0", _text(process, shared | facts)
        first_node += max(job.world_size or 0, max(nodes, default=-1) + 1)


@lru_cache(maxsize=4096)
def _name(text: str) -> str:
    text = printable(text)
    for structure, harmless in _STRUCTURE.items():
        text = text.replace(structure, harmless)
    return text.strip() or "?"


def _text(process: Process, facts: Mapping[str, object]) -> str:
    flat, paths = [], []

    def add(path: str, name: str, calls: int, own_ns: float, total_ns: float, group: str) -> None:
        numbers = f"{calls} 0 {own_ns / 1000:.3f} {total_ns / 1000:.3f} 0"
        flat.append(f'"{name}" {numbers} GROUP="{group}"')
        paths.append(f'"{path} => {name}" {numbers} GROUP="TAU_CALLPATH | {group}"')

    in_calls_ns, calls = 0.0, 0
    for row in process.functions:
        bound = calls_are_bound(row) or (time_is_bound(row) and row.total_ns is not None)
        name = _name(row.name) + (" [at least]" if bound else " [estimated]" if row.sampled else "")
        group = (
            _name(row.lib).upper()
            + ("" if row.exact else " | INEXACT")
            + (" | UNTIMED" if row.total_ns is None else "")
        )
        self_ns = own_ns(row)
        add(ROOT, name, best_calls(row), self_ns, best_ns(row), group)
        in_calls_ns += self_ns
        calls += best_calls(row)
    for region in process.regions:
        # Regions overlap the calls and the root, which already hold all of the exclusive time.
        name = "[region] " + _name(".".join((*region.parents, region.name)).replace("/", "|"))
        add(ROOT, name, region.calls, 0, region.total_ns, "TAU_USER" + ("" if region.exact else " | INEXACT"))

    # Hatchet reads the root's times as integers.
    whole_ns = max(process.observed_ns, in_calls_ns)
    root = f'"{ROOT}" 1 {calls} {round((whole_ns - in_calls_ns) / 1000)} {round(whole_ns / 1000)} 0 GROUP="TAU_DEFAULT"'
    in_flight = ", ".join(call.name for call in process.in_flight)
    own_facts = {"Executable": process.comm, "pid": process.pid, "Rank": process.rank, "In flight": in_flight}
    header = f"# Name Calls Subrs Excl Incl ProfileCalls # {_metadata({**facts, **own_facts})}"
    count = f"{1 + len(flat) + len(paths)} templated_functions_MULTI_TIME"
    # Without user events their section is left out, as pprof takes an empty one for an error.
    return "\n".join([count, header, root, *flat, *paths, "0 aggregates", ""])


def _metadata(facts: Mapping[str, object]) -> str:
    """Formats the metadata. The metric must come first, and "#" is escaped because Hatchet stops reading at one."""
    attributes = ["<name>Metric Name</name><value>TIME</value>", SIGNATURE] + [
        f"<name>{name}</name><value>{escape(printable(str(value))).replace('#', '&#35;')}</value>"
        for name, value in facts.items()
        if value not in (None, "")
    ]
    return "<metadata>" + "".join(f"<attribute>{attribute}</attribute>" for attribute in attributes) + "</metadata>"
