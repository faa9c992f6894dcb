"""Runs `ebpf-trace stuck`: finds the workers, observes and judges them, and returns the result as a Profile."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.analysis.ranks import notes_on_ranks
from ebpf_trace.catalog.load import Catalog, built_in
from ebpf_trace.catalog.roles import PARALLEL
from ebpf_trace.errors import TraceError
from ebpf_trace.process.files import OpenFiles
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.process.symbolize import Address, Symbolizer
from ebpf_trace.profile.model import InFlight, Location, Process, Profile
from ebpf_trace.stuck.mpi_arguments import peer_and_tag
from ebpf_trace.stuck.observe import observe
from ebpf_trace.stuck.polling import is_poll
from ebpf_trace.stuck.verdict import Evidence, Verdict, judge_process, judge_thread
from ebpf_trace.stuck.workers import Worker, find_workers, lost_ranks
from ebpf_trace.targets.selection import Selection

T = TypeVar("T")
_Address = tuple[ProcessImage, int | None]

_NAMING_S = 1.5


def survey(selection: Selection, wait_s: float) -> Profile:
    """Finds where each of the selected workers is, and whether it moves on within `wait_s`."""
    if os.uname().machine != "x86_64":
        raise TraceError("`stuck` reads only x86-64 stacks.", "Use a debugger, or `eu-stack -p PID`.")
    start_time = time.time()
    catalog = Catalog(tuple(library for library in built_in() if library.roles.intersection(PARALLEL)))
    with ExitStack() as resources:
        pids = selection.find()
        workers = find_workers(pids, Modules(catalog, OpenFiles()), resources)
        if not workers:
            raise TraceError(
                f"Nothing in {selection.description} uses MPI, OpenSHMEM, CUDA, NCCL or OpenMP.",
                "Give the PID of the launcher or of a rank, on a node where ranks run.",
            )
        lost = lost_ranks(workers, set(pids))
        evidence = defaultdict(list)
        for thread, found in observe([worker.image for worker in workers if worker.image], wait_s).items():
            evidence[thread.image].append(found)
        verdicts = {image: _verdicts(found) for image, found in evidence.items()}
        sites = _locate((image, address) for image, each in verdicts.items() for address in map(_site_address, each))
        processes = [_process(worker, verdicts, sites, round(wait_s * 1e9)) for worker in workers]

    if any(process.rank is not None for process in processes):
        # A process that has no rank and is in no call is a helper that a rank or the launcher started. Leave it out.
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
        notes=(*notes_on_ranks(processes), *_notes(evidence, verdicts, lost)),
    )
    return with_findings(profile)


def _verdicts(evidence: Sequence[Evidence]) -> list[Verdict]:
    """The verdict on the process comes first. If it is hung, those on its other hung threads follow."""
    verdicts = [judge_thread(each) for each in evidence]
    first = judge_process(verdicts)
    return [first, *(each for each in verdicts if each is not first and each.state == first.state == "hung")]


def _site_address(verdict: Verdict) -> int | None:
    """An address just past an instruction of the user's line, as a return address is."""
    if verdict.api or not verdict.look or not verdict.look.own:
        return verdict.return_address
    return verdict.look.own[0].inside + 1


def _locate(addresses: Iterable[_Address]) -> dict[_Address, Location]:
    """Finds each return address's source line."""
    wanted = {
        (image, address): Address(image.handle, image.handle.uid, image.handle.gid, code, address, exact=False)
        for image, address in addresses
        if address and (code := image.address_space.at(address - 1)) and code.file
    }
    return dict(zip(wanted, Symbolizer(_NAMING_S).locate(list(wanted.values())), strict=True))


def _process(
    worker: Worker,
    verdicts: Mapping[ProcessImage, Sequence[Verdict]],
    sites: Mapping[_Address, Location],
    wait_ns: int,
) -> Process:
    process, image = replace(worker.process, observed_ns=wait_ns), worker.image
    if image is None:
        return process
    if not image.handle.alive():
        return replace(process, state="dead")
    if image not in verdicts:  # Its main thread has exited, and the others are idle.
        return replace(process, state="outside")
    calls = []
    for verdict in verdicts[image]:
        if api := verdict.api:
            hung = verdict.state == "hung"
            peer = tag = None
            if hung and verdict.look and verdict.look.call and verdict.return_address:
                peer, tag = peer_and_tag(image, verdict.look.call, verdict.return_address)
            site = sites.get((image, _site_address(verdict)))
            age_ns = wait_ns if hung else None
            calls.append(
                InFlight(api.lib, api.name, age_ns, api.category, verdict.thread, 0, peer, tag, site, is_poll(api))
            )
    first = verdicts[image][0]
    site = None if first.api else sites.get((image, _site_address(first)))
    return replace(process, state=first.state, site=site, in_flight=tuple(calls))


def _notes(
    evidence: Mapping[ProcessImage, Sequence[Evidence]], verdicts: Mapping[ProcessImage, Sequence[Verdict]], lost: int
) -> tuple[str, ...]:
    notes = []
    if lost:
        ranks = "1 rank that was" if lost == 1 else f"{lost:,} ranks that were"
        notes.append(f"{ranks} started on {os.uname().nodename} {'is' if lost == 1 else 'are'} dead.")
    hung = [(image, each) for image, found in verdicts.items() for each in found if each.state == "hung"]
    unwatched = {each.thread for found in evidence.values() for each in found if each.moved is None}
    if any(verdict.thread in unwatched for _, verdict in hung):
        notes.append(
            "Some threads could not be watched between looks. They were at the same place each time, "
            "with the same local variables, as a fast loop that counts nothing would be too."
        )
    if any((verdict.return_address or 0) in image.probe_area for image, verdict in hung):
        notes.append("A tracer's return probes hide where some calls were made from.")
    return tuple(notes)


def _shared(values: Iterable[T | None]) -> T | None:
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None
