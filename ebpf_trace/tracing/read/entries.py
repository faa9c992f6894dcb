"""From one process's records in the kernel to its entry in the profile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ebpf_trace.abi.cuda import KernelNames, kernel_at
from ebpf_trace.abi.world import recorded_world
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role
from ebpf_trace.kernel.constants import KERNEL_IS_NAMED, DetailKind, ProcessFlag
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import ProcessRecord
from ebpf_trace.process.identity import with_world
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import CallSite, Kernel, ParallelRegion, Peer, Process, Stints
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.tracing.parse.parsers import Parsers
from ebpf_trace.tracing.read.begun import with_begun
from ebpf_trace.tracing.read.collected_process import CollectedProcess
from ebpf_trace.tracing.read.gpu_communicators import gpu_communicators
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.read.parties import times_by_party
from ebpf_trace.tracing.read.regions import RegionBuilder
from ebpf_trace.tracing.read.rows import ALL_ONES, RowBuilder, error_name
from ebpf_trace.tracing.traced_process import NumberedFunction


class EntryBuilder:
    def __init__(self, catalog: Catalog, maps: Maps, functions: Sequence[NumberedFunction], parsers: Parsers) -> None:
        self._catalog = catalog
        self._maps = maps
        self._functions = functions
        self._parsers = parsers
        self._marker_libs = catalog.with_role(Role.MARKERS)
        self._gpu_collectives = catalog.with_role(Role.GPU_COLLECTIVES)
        self._rows = RowBuilder(catalog, maps, functions)
        self.regions = RegionBuilder(maps, functions)
        self._kernel_names = KernelNames(maps)

    def entry(self, records: KernelRecords, brief: bool = False) -> Process:
        """Call it once the records' addresses have been looked up. A `brief` entry has no call sites or peers."""
        process, details, functions = records.process, records.details, self._functions
        traced = process.traced
        record = self._maps.processes.copy(traced.slot.number)
        observed_ns = max(records.until_ns - (traced.began_ns or records.until_ns), 0)
        cost_ns = max([record.ended_cost_ns, *(self._maps.threads[index].cost_ns for index in records.threads)])
        share = min(cost_ns / observed_ns, 0.98) if observed_ns else 0.0
        paused_ns = record.paused_ns(records.until_ns)
        rows = list(self._rows.rows(records, bool(record.missed), paused_ns, brief))
        regions, unpaired = self.regions.regions(records, rows, not record.missed and self._saw_all_markers(records))
        sites = (
            CallSite(api.lib, api.name, process.location(address), calls, total_ns, _bytes(api, size, unsized))
            for function, address, (calls, total_ns, size, unsized) in details[DetailKind.CALLER]
            if calls and (api := functions[function].api)
        )
        peers = (
            Peer(api.lib, None if rank == ALL_ONES else rank, calls, _bytes(api, size, unsized), inbound)
            for kind, inbound in ((DetailKind.PEER_OUT, False), (DetailKind.PEER_IN, True))
            for function, rank, (calls, _, size, unsized) in details[kind]
            if calls and (api := functions[function].api)
        )
        kernels = tuple(
            Kernel(self.kernel_name(process, key), calls, total_ns, functions[function].api.lib)
            for function, key, (calls, total_ns, _, _) in details[DetailKind.KERNEL]
            if calls
        )
        by_name = {(row.lib, row.name): row for row in rows}
        times, peer_waits = times_by_party(details[DetailKind.PARTY], process.communicators, functions, by_name)
        if self._maps.abi(traced.slot.number).saw_init and not (record.missed or paused_ns):
            times = with_begun(times, records, functions, by_name)
        if not self._gpu_collectives.isdisjoint(traced.libraries):
            times += gpu_communicators(records, self._maps, functions, by_name, not (record.missed or paused_ns))
        apart = [Process(None, "", peers=() if brief else tuple(peers), kernels=kernels)]
        return replace(
            self.identity(process),
            comm=process.comm,
            affinity=process.affinity,
            threads=process.threads or None,
            observed_ns=max(observed_ns - paused_ns, 0),
            paused_ns=paused_ns,
            ended=traced.ended_ns is not None,
            timing="exits" if traced.inspection.timing & ProcessFlag.AT_EXITS else "return",
            overhead=round(share / (1 - share), 6),
            functions=tuple(rows if brief else sorted(rows, key=lambda row: (-sums.best_ns(row), row.name))),
            in_flight=tuple(
                replace(call, site=process.location(address)) if address else call
                for call, address in records.in_flight
            ),
            call_sites=() if brief else tuple(sorted(_by_line(sites), key=lambda site: -site.total_ns)),
            peers=sums.peers(apart),
            communicators=times,
            peer_waits=peer_waits,
            kernels=sums.kernels(apart),
            parallel_regions=tuple(self._parallel_regions(records)),
            regions=regions,
            unpaired_markers=unpaired,
            unread_markers=self.regions.unread(records),
            stints=() if brief else tuple(_stints(record)),
        )

    def identity(self, process: CollectedProcess) -> Process:
        """Who the process is, with the rank that its MPI library has shown since it was inspected."""
        traced = process.traced
        world = recorded_world(self._maps.processes[traced.slot.number])
        return with_world(traced.identity, world, traced.inspection.claimed)

    def kernel_name(self, process: CollectedProcess, kernel_id: int) -> str:
        demangle = partial(self._parsers.demangle, user=process.traced.user)
        if kernel_id & KERNEL_IS_NAMED:
            return self._kernel_names.name(kernel_id, demangle)
        return kernel_at(process.location(kernel_id, exact=True), kernel_id, demangle)

    def error_name(self, api: Api, code: int) -> str:
        return error_name(self._catalog, api, code)

    def _saw_all_markers(self, records: KernelRecords) -> bool:
        apis = ((function, self._functions[function].api) for function in records.gaps)
        sampled = any(api.is_marker and records.gaps_of(api.lib, function) for function, api in apis)
        return not (sampled or any(map(records.process.traced.may_have_missed, self._marker_libs)))

    def _parallel_regions(self, records: KernelRecords) -> Iterator[ParallelRegion]:
        process = records.process
        runs: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        bodies_sampled = False
        for function, key, numbers in sorted(records.details[DetailKind.BODY]):
            runs[key >> 32].append(numbers)
            bodies_sampled |= bool(records.gaps_of(self._functions[function].api.lib, function))
        for function, address, (calls, total_ns, _, _) in records.details[DetailKind.PARALLEL]:
            if calls:
                lib, threads = (
                    self._functions[function].api.lib,
                    runs.get(process.sites.body_points.get(address, -1), []),
                )
                every_run_seen = max((numbers[0] for numbers in threads), default=0) >= calls
                missed = process.traced.may_have_missed(lib) or bodies_sampled or records.gaps_of(lib, function)
                times = tuple(numbers[1] for numbers in threads)
                site = process.location(address, exact=True)
                timed_calls = min((numbers[0] for numbers in threads), default=0)
                yield ParallelRegion(site, calls, total_ns, times, every_run_seen and not missed, timed_calls)


def _by_line(sites: Iterator[CallSite]) -> tuple[CallSite, ...]:
    return sums.call_sites([Process(None, "", call_sites=tuple(sites))])


def _bytes(api: Api, size: int, unsized: int) -> int | None:
    return size if api.sized and not unsized else None


def _stints(record: ProcessRecord) -> Iterator[Stints]:
    for long, each in enumerate(record.stints):
        if each.count:
            sampled_ns = {state: time_ns for state, time_ns in zip(STATES, each.sampled_ns, strict=True) if time_ns}
            yield Stints(bool(long), each.count, each.total_ns, each.excess_ns, sampled_ns)
