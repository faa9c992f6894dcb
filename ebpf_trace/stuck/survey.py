"""The answer of `ebpf-trace stuck`, as a Profile."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TypeVar

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.binaries.dwarf.lines import locate
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.load import Catalog, built_in
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import InFlight, Location, Process, Profile
from ebpf_trace.stuck.arguments import peer_and_tag
from ebpf_trace.stuck.members import Member, find_members, lost_ranks
from ebpf_trace.stuck.module import Module
from ebpf_trace.stuck.observe import observe
from ebpf_trace.stuck.polling import is_poll
from ebpf_trace.stuck.space import Modules, Space
from ebpf_trace.stuck.verdict import Evidence, Verdict, judge_process, judge_thread
from ebpf_trace.targets.selection import Selection

T = TypeVar("T")

_LIBRARIES = ("mpi", "shmem", "cuda", "cudart", "nccl", "omp")
_NAMING_S = 1.5


def survey(selection: Selection, wait_s: float) -> Profile:
    """Where each of the selected workers is, and whether it moves on within `wait_s`."""
    if os.uname().machine != "x86_64":
        raise TraceError("`stuck` reads only x86-64 stacks.", "Use a debugger, or `eu-stack -p PID`.")
    start_time = time.time()
    catalog = Catalog(tuple(library for library in built_in() if library.name in _LIBRARIES))
    with ExitStack() as resources:
        pids = selection.find()
        members = find_members(pids, Modules(catalog, resources), resources)
        if not members:
            raise TraceError(
                f"Nothing in {selection.description} uses MPI, OpenSHMEM, CUDA, NCCL or OpenMP.",
                "Give the PID of the launcher or of a rank, on a node where ranks run.",
            )
        lost = lost_ranks(members, set(pids))
        evidence = defaultdict(list)
        for thread, found in observe([member.space for member in members if member.space], wait_s).items():
            evidence[thread.space].append(found)
        verdicts = {space: _verdicts(found) for space, found in evidence.items()}
        sites = _locate((space, address) for space, each in verdicts.items() for address in map(_site, each))
        processes = [_process(member, verdicts, sites, round(wait_s * 1e9)) for member in members]

    if any(process.rank is not None for process in processes):
        # What is left has no rank and waits in no call: a helper that a rank or the launcher started.
        processes = [each for each in processes if each.rank is not None or each.state != "outside"]
    if all(process.state == "unreadable" for process in processes):
        raise TraceError(
            f"The threads of {selection.description} cannot be read: ptrace and perf events are both refused.",
            "Run with sudo. A container needs CAP_SYS_PTRACE.",
        )
    profile = Profile(
        run_id=os.urandom(8).hex(),
        host=os.uname().nodename,
        target=selection.description,
        start_time=start_time,
        end_time=time.time(),
        job=_shared(process.job for process in processes),
        world_size=_shared(process.world_size for process in processes),
        processes=tuple(sorted(processes, key=lambda each: (each.rank is None, each.rank, each.pid))),
        notes=_notes(evidence, verdicts, lost),
    )
    return with_findings(profile)


def _verdicts(evidence: Sequence[Evidence]) -> list[Verdict]:
    """The one that speaks for the process, then those on its other hung threads if it is hung."""
    verdicts = [judge_thread(each) for each in evidence]
    first = judge_process(verdicts)
    return [first, *(each for each in verdicts if each is not first and each.state == first.state == "hung")]


def _site(verdict: Verdict) -> int | None:
    """The user's line, as a return address."""
    if verdict.api or not verdict.place or not verdict.place.own:
        return verdict.return_address
    return verdict.place.own[0].inside + 1


def _locate(wanted: Iterable[tuple[Space, int | None]]) -> dict[tuple[Space, int | None], Location]:
    by_module: dict[Module, dict[tuple[Space, int | None], int]] = defaultdict(dict)
    for space, address in wanted:
        if address and (loaded := space.at(address - 1)):
            with suppress(BadElf):
                by_module[loaded.module][space, address] = loaded.module.elf.offset(address - 1 - loaded.bias) + 1

    def in_module(module: Module) -> dict[tuple[Space, int | None], Location]:
        offsets = sorted(set(by_module[module].values()))
        space = next(iter(by_module[module]))[0]
        rights = space.target.uid, space.target.gid, space.root
        found = dict(zip(offsets, locate(module.fd, module.path, offsets, *rights, limit_s=_NAMING_S), strict=True))
        return {key: found[offset] for key, offset in by_module[module].items()}

    with ThreadPoolExecutor(8) as pool:
        return {key: site for found in pool.map(in_module, by_module) for key, site in found.items()}


def _process(
    member: Member,
    verdicts: Mapping[Space, Sequence[Verdict]],
    sites: Mapping[tuple[Space, int | None], Location],
    wait_ns: int,
) -> Process:
    process, space = replace(member.process, observed_ns=wait_ns), member.space
    if space is None:
        return process
    if not space.target.alive():
        return replace(process, state="dead")
    if space not in verdicts:  # Its main thread has exited, and the others rest.
        return replace(process, state="outside")
    calls = []
    for verdict in verdicts[space]:
        if api := verdict.api:
            hung = verdict.state == "hung"
            peer = tag = None
            if hung and verdict.place and verdict.place.call and verdict.return_address:
                peer, tag = peer_and_tag(space, verdict.place.call, verdict.return_address)
            site = sites.get((space, _site(verdict)))
            age_ns = wait_ns if hung else None
            calls.append(
                InFlight(api.lib, api.name, age_ns, api.category, verdict.thread, 0, peer, tag, site, is_poll(api))
            )
    first = verdicts[space][0]
    site = None if first.api else sites.get((space, _site(first)))
    return replace(process, state=first.state, site=site, in_flight=tuple(calls))


def _notes(
    evidence: Mapping[Space, Sequence[Evidence]], verdicts: Mapping[Space, Sequence[Verdict]], lost: int
) -> tuple[str, ...]:
    notes = []
    if lost:
        ranks = "1 rank that was" if lost == 1 else f"{lost:,} ranks that were"
        notes.append(f"{ranks} started on {os.uname().nodename} {'is' if lost == 1 else 'are'} dead.")
    hung = [(space, each) for space, found in verdicts.items() for each in found if each.state == "hung"]
    unwatched = {each.thread for found in evidence.values() for each in found if each.moved is None}
    if any(verdict.thread in unwatched for _, verdict in hung):
        notes.append(
            "Some threads could not be watched between looks. They were at the same place each time, "
            "with the same local variables, as a fast loop that counts nothing would be too."
        )
    if any((verdict.return_address or 0) in space.probe_area for space, verdict in hung):
        notes.append("A tracer's return probes hide where some calls were made from.")
    return tuple(notes)


def _shared(values: Iterable[T | None]) -> T | None:
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None
