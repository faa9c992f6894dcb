"""Makes each process's probes match its latest inspection, and tells the collector about the process."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from ebpf_trace.catalog.model import Api
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.constants import MAX_PROGRAM_RANGES, PointFlag, ProcessFlag, Table
from ebpf_trace.kernel.links import Linker
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.linux import procfs
from ebpf_trace.linux.maps import Mapping
from ebpf_trace.process.files import MappedFile
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.attach.link_group import LinkGroup
from ebpf_trace.tracing.attach.link_groups import LinkGroups, OtherProcesses
from ebpf_trace.tracing.attach.other_tracers import SECOND_TRACER, OtherTracers
from ebpf_trace.tracing.attach.point_table import BODY_NAME, PointSet, PointTable, TableFull, Wanted
from ebpf_trace.tracing.attach.probed_process import ProbedProcess
from ebpf_trace.tracing.attach.slots import Slots
from ebpf_trace.tracing.budget.job_budget import JobBudget, JobBudgets
from ebpf_trace.tracing.follow.inspection import Inspection
from ebpf_trace.tracing.follow.selected_process import SelectedProcess
from ebpf_trace.tracing.jobs import JobLabels, budget_key, tenant_of
from ebpf_trace.tracing.notes import Notes, listed
from ebpf_trace.tracing.parse.answers import FileFacts, Plan
from ebpf_trace.tracing.read.in_flight import OpenCall, open_calls
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.traced_process import LibraryStart, TracedProcess

_NO_MPI_LAYOUT = "its calls have no bytes or peers."
_SLOW_FORKS = (
    "Probing the system's libraries takes about 0.1 s for each new process. That is outside the budget and the "
    "estimated overhead, and shows as time in its parent's fork and wait."
)
_MANY_CALLERS = (
    f"More than {MAX_PROGRAM_RANGES} of the program's files call MPI or SHMEM. "
    "The calls that the others make from callbacks are not counted."
)
_MOST_BODIES = 256
"""In one file."""
_RELOAD_NS = 2_000_000_000
"""An unloaded library keeps its probes for this long, if a lease guards it. It may be loaded again at once."""


class Attacher:
    """Only the control thread uses it, but for `identities`."""

    def __init__(
        self,
        settings: Settings,
        maps: Maps,
        table: PointTable,
        linker: Linker,
        others: OtherProcesses,
        notes: Notes,
        publish: Callable[[TracedProcess], None],
    ) -> None:
        self._settings = settings
        self._maps = maps
        self._table = table
        self._notes = notes
        self._publish = publish
        self._slow_links = linker.is_slow
        self.slots = Slots(settings, maps)
        self.jobs = JobBudgets()
        self.links = LinkGroups(
            table, linker, settings.system_libs, others, self._open_calls, self._link_failed, self._calls_missed
        )
        self._other_tracers = OtherTracers()
        self.found_other_tracer = False
        self.identities: dict[int, Process] = {}
        """Of the processes that are traced now, by PID. Any thread may copy it."""
        self._processes: dict[SelectedProcess, ProbedProcess] = {}
        self._changed: set[ProbedProcess] = set()
        self._unfreed: dict[int, ProbedProcess] = {}
        """The processes that have ended and whose records the collector has not freed yet, by serial."""
        self._awaiting_room: dict[SelectedProcess, set[int]] = {}
        self._newcomers = 0

    def attach(self, selected: SelectedProcess, late: bool) -> bool:
        """Asks for the probes, which `go_live` then makes. `late` says that it may have called its new libraries.

        Returns False if it must be called again once the collector has freed a slot.
        """
        inspection = selected.inspection
        if not inspection.identity:
            return True
        process = self._processes.get(selected) or self._enrol(selected, late)
        if process is None:
            return False
        before, process.inspection, process.identity = process.inspection, inspection, inspection.identity
        self._changed.add(process)
        process.loads_unseen = late
        for file in [file for file in process.files if file.outdated]:
            self.unprobe(file)
        self._settle_doubts(process)
        probed_before = set(process.files)
        if inspection.timing != before.timing:
            self._leave_mistimed(process, before, late)
        for file in process.files:
            process.files[file] = None if file in inspection.facts else process.files[file] or time.monotonic_ns()
        self._leave_unloaded(process)
        for file, plan in inspection.plans.items():
            if file not in process.files and not file.outdated:
                self._probe_file(process, file, plan)
                if late and file not in probed_before:
                    process.late |= inspection.facts[file].libs
        self._install_layouts(process, before)
        self._install_program_ranges(process)
        if inspection.bodies != before.bodies or inspection.timing != before.timing:
            self._probe_bodies(process)
        # Each process may call every function as soon as it is live. Those that have ended keep the rows they have.
        kept = self._maps.held(Table.ROWS) if self._unfreed else 0
        self._maps.reserve_rows(kept + len(self._processes) * self._table.function_count)
        return True

    def _enrol(self, selected: SelectedProcess, late: bool) -> ProbedProcess | None:
        identity, user = selected.inspection.identity, selected.inspection.user
        assert identity and user
        tenant = tenant_of(identity)
        if not self.slots.has_room(tenant):
            if self._awaiting_room.setdefault(selected, set(self._unfreed)).intersection(self._unfreed):
                return None
            share = "a user's share of " * self._settings.shared_node
            most = self._settings.limits.processes
            self._notes.add(f"More than {share}{most:,} processes ran at once. Raise --max-processes.", identity)
        self._awaiting_room.pop(selected, None)
        slot, job = self.slots.take(tenant, JobLabels.of(identity)), self.jobs.join(budget_key(identity))
        self._processes[selected] = process = ProbedProcess(selected.handle, slot, identity, user, tenant, job)
        self.slots.enrol(process)
        if self._other_tracers.claim(process.pid):
            self.found_other_tracer = True
            self._notes.add(SECOND_TRACER, identity)
        # The system's libraries take a link for each process, and the kernel stalls forks while it changes one.
        if (late or selected.held) and any(each.lib in self._settings.system_libs for each in identity.libraries):
            self._newcomers += 1
            if self._newcomers > 1:
                self._notes.add(_SLOW_FORKS)
        return process

    def _leave_mistimed(self, process: ProbedProcess, before: Inspection, late: bool) -> None:
        """A library that return probes could harm has come. They must be gone before it runs."""
        facts, changed = process.inspection.facts, process.inspection.timing ^ before.timing
        mistimed = {file for file in process.files if file not in facts or facts[file].concerns & changed}
        left = self.links.leave(process, mistimed, now=changed != ProcessFlag.HAS_FRAMEWORK)  # That harms nothing.
        process.files = {file: when for file, when in process.files.items() if file not in mistimed}
        if left and (late or len(procfs.threads(process.pid)) > 1):
            process.inexact = process.inexact.union(*(group.libs for group in left))

    def unprobe(self, file: MappedFile) -> list[SelectedProcess]:
        """Takes every probe off a file that is about to be written. Returns the processes that may still map it."""
        self.links.close_where(lambda group: group.file is file)
        mappers = []
        for selected, process in self._processes.items():
            if file in process.files:
                del process.files[file]
                if mappings := [code.mapping for code in process.inspection.space if code.file is file]:
                    process.in_doubt |= dict.fromkeys(mappings, (file, process.inspection.facts[file].libs))
                self._changed.add(process)
                mappers.append(selected)
        return mappers

    def _settle_doubts(self, process: ProbedProcess) -> None:
        for mapping, (file, libs) in list(process.in_doubt.items()):
            code = process.inspection.space.at(mapping.start)
            if code and code.file is file:
                continue  # This inspection began before the writer came.
            del process.in_doubt[mapping]
            if code and code.mapping == mapping and libs:
                process.inexact |= libs
                note = f"{file.path} was opened for writing while it was in use. Its calls were missed for a moment."
                self._notes.add(note, process.identity)

    def may_have_unloaded(self, selected: SelectedProcess) -> bool:
        """For a held process at a stop: whether it has dropped a probed file that no lease guards."""
        process = self._processes.get(selected)
        unguarded = {file for file in process.files if not file.guarded} if process else ()
        code = (each for each in selected.inspection.space if each.file in unguarded) if unguarded else ()
        return not all(selected.handle.still_maps(each.mapping) for each in code)

    def _leave_unloaded(self, process: ProbedProcess) -> None:
        long_ago_ns = time.monotonic_ns() - _RELOAD_NS
        unloaded = ((file, when_ns) for file, when_ns in process.files.items() if when_ns)
        if gone := {file for file, when_ns in unloaded if when_ns < long_ago_ns or not file.guarded}:
            self.links.leave(process, gone, now=not all(file.guarded for file in gone))
            self.links.close_where(lambda group: group.file in gone and not group.processes)
            process.files = {file: when_ns for file, when_ns in process.files.items() if file not in gone}

    def _point_set(self, process: ProbedProcess, file: MappedFile) -> PointSet:
        concerns = process.inspection.facts[file].concerns
        timing = process.inspection.timing & concerns
        point_set = self._table.acquire((file.content, file.path, timing), timing, concerns)
        if point_set in process.point_sets:
            self._table.release(point_set)
        process.point_sets.add(point_set)
        return point_set

    def _probe_file(self, process: ProbedProcess, file: MappedFile, plan: Plan) -> None:
        point_set, functions = self._point_set(process, file), process.inspection.facts[file].functions
        unsafe = [functions[index] for index, placement in plan.placements.items() if not placement]
        if unsafe := [each for each in unsafe if self._shows(each.api) or each.api.is_marker]:
            process.partial |= {(each.api.lib, each.api.name) for each in unsafe if each.symbol.ifunc}
            names = listed(sorted({each.api.name for each in unsafe}))
            reason = "no instruction there is safe and runs once a call"
            self._notes.add(f"{names} in {file.name} cannot be traced: {reason}.", process.identity)
        problem = plan.problem
        if not (problem or point_set.has_functions):
            apis = ((functions[index].api, placement) for index, placement in plan.placements.items())
            wanted = [Wanted(api, at, 0 if self._shows(api) else PointFlag.SILENT) for api, at in apis if at]
            try:
                self._table.add(point_set, wanted, process.tenant)
                point_set.has_functions = True
            except TableFull as error:
                problem = error.cause
        process.files[file] = None
        if problem:
            self._notes.add(f"{file.path} cannot be traced: {problem}", process.identity)
        else:
            self.links.join(process, file, point_set)

    def _shows(self, api: Api) -> bool:
        return self._settings.shows(api, self._slow_links)

    def _install_layouts(self, process: ProbedProcess, before: Inspection) -> None:
        inspection, identity = process.inspection, process.identity
        for code in inspection.space if process.slot.serial else ():
            plan = inspection.plans.get(code.file) if code.file else None
            if plan and plan.layout and before.space.at(code.mapping.start) != code:
                if code.file and plan.layout.is_unknown_mpi:
                    self._notes.add(
                        f"The handles of {code.file.name} are of an unknown kind: {_NO_MPI_LAYOUT}", identity
                    )
                bias = plan.load_bias(code.mapping)
                plan.layout.install(self._maps.processes[process.slot.number], bias, identity.rank, identity.world_size)

    def _install_program_ranges(self, process: ProbedProcess) -> None:
        """Tells the probes where the program's own code is, so that they count the calls of its callbacks."""
        codes = _program_code(process.inspection)
        if not process.slot.serial or codes == process.program_code:
            return
        process.program_code = codes
        if len(codes) > MAX_PROGRAM_RANGES:
            self._notes.add(_MANY_CALLERS, process.identity)
        wanted = [
            (mapping.start, mapping.end - mapping.start, self._table.all_libs_but(_linked_in(facts)))
            for mapping, facts in codes[:MAX_PROGRAM_RANGES]
        ]
        for record, new in itertools.zip_longest(self._maps.processes[process.slot.number].program, wanted):
            if (record.start, record.bytes, record.libs) != (new := new or (0, 0, 0)):
                record.libs = 0  # The probes may be reading it.
                record.start, record.bytes, record.libs = new

    def _probe_bodies(self, process: ProbedProcess) -> None:
        """Times each OpenMP region's body on every thread that runs it. A body has no row of its own."""
        api = Api(process.inspection.body_lib or "", BODY_NAME, runs_user_code=True)
        for address, (file, offset, placement) in process.inspection.bodies.items():
            if file.outdated:
                continue
            point_set = self._point_set(process, file)
            if offset not in point_set.bodies and len(point_set.bodies) < _MOST_BODIES:
                try:
                    wanted = Wanted(api, placement, PointFlag.SILENT | PointFlag.BODY)
                    [point_set.bodies[offset]] = self._table.add(point_set, [wanted], process.tenant)
                except TableFull:  # The region then has no times by thread.
                    continue
            if offset in point_set.bodies:
                process.bodies[address] = point_set.bodies[offset]
                process.files[file] = None
                self.links.join(process, file, point_set)

    def go_live(self) -> bool:
        """Makes the links, and only then lets the probes record. Returns whether any process gained a library."""
        self.links.arrange()
        changed, self._changed = self._changed, set()
        now_ns = time.monotonic_ns()
        gained = False
        for process in changed:
            for lib in {library.lib for library in process.identity.libraries} - process.libraries.keys():
                process.libraries[lib] = LibraryStart(now_ns, process.job.gaps(now_ns))
                gained = True
            self.identities[process.pid] = process.identity
            if process.slot.serial:
                self._publish(process.snapshot())
            self.slots.activate(process)
        return gained

    def never_ran(self, selected: SelectedProcess) -> None:
        """The process turns out to have been stopped since its fork or exec, so no probe came late."""
        if (process := self._processes.get(selected)) and process.late:
            process.late = frozenset()
            self._changed.add(process)

    def mark_inexact(self, selected: SelectedProcess) -> None:
        if process := self._processes.get(selected):
            self._mark(process, (library.lib for library in process.identity.libraries))

    def _mark(self, process: ProbedProcess, libs: Iterable[str]) -> None:
        process.inexact = process.inexact.union(libs)
        self._changed.add(process)

    def _link_failed(self, process: ProbedProcess, file: MappedFile, libs: set[str], error: Exception) -> None:
        if isinstance(error, OSError):
            cause = f"the kernel refused to probe it ({error.strerror})"
        elif isinstance(error, TraceError) and not self._settings.shared_node:
            raise error
        else:
            cause = str(error).partition("\n")[0]
        self._mark(process, libs)
        if process.handle.alive():
            self._notes.add(f"{file.path} cannot be traced: {cause}.", process.identity)

    def _calls_missed(self, process: ProbedProcess, group: LinkGroup) -> None:
        if not group.libs:
            return
        self._mark(process, group.libs)
        self._notes.add(
            f"Another process mapped {group.file.name}. Calls were missed while the probes were moved off it.",
            process.identity,
        )

    def _open_calls(self, processes: Iterable[ProbedProcess]) -> Iterator[set[OpenCall]]:
        threads = self._maps.threads_by_serial()
        return (open_calls(self._maps, threads.get(process.slot.serial, ())) for process in processes)

    def identities_in(self, job: JobBudget) -> list[Process]:
        return [process.identity for process in self._processes.values() if process.job is job]

    def in_slot(self, index: int) -> SelectedProcess | None:
        return next((selected for selected, process in self._processes.items() if process.slot.number == index), None)

    def detach(self, selected: SelectedProcess) -> JobBudget | None:
        """The process has exited, or called exec. Returns its job, if that has now ended."""
        self._awaiting_room.pop(selected, None)
        process = self._processes.pop(selected, None)
        if process is None:
            return None
        self._changed.discard(process)
        self.identities.pop(process.pid, None)
        # A link follows its process through an exec, and the new program may be a rewritten file.
        unguarded = selected.execed and not all(file.guarded for file in process.files)
        self.links.leave(process, process.files, now=unguarded)
        self._other_tracers.give_up(process.pid)
        self.slots.retire(process)
        self.jobs.leave(process.job)
        if process.slot.serial:
            now_ns = time.monotonic_ns()
            gaps = process.job.gaps(now_ns)
            self._unfreed[process.slot.serial] = process
            self._publish(process.snapshot()._replace(ended_ns=now_ns, execed=selected.execed, gaps=lambda _: gaps))
        else:
            self._give_back(process)
        return None if process.job.processes else process.job

    def freed(self, serials: Collection[int]) -> None:
        """The collector has taken these processes' records out of the kernel."""
        for serial in serials:
            self._give_back(self._unfreed.pop(serial))

    def _give_back(self, process: ProbedProcess) -> None:
        self.slots.give_back(process.slot, process.tenant)
        for point_set in process.point_sets:
            self._table.release(point_set)

    def tidy(self) -> None:
        """Call it about once a second."""
        for process in self._processes.values():
            self._leave_unloaded(process)
        self.links.tidy()

    def close(self) -> None:
        self._other_tracers.close()


def _linked_in(facts: FileFacts) -> set[str]:
    """The libraries that may call themselves from this file. Our own marker has no return probe, and calls nothing."""
    return {each.api.lib for each in facts.functions if each.api.returns or not each.api.is_marker}


def _program_code(inspection: Inspection) -> list[tuple[Mapping, FileFacts]]:
    """The executable comes first."""
    codes = ((code.mapping, inspection.facts[code.file]) for code in inspection.space if code.file)
    return sorted((each for each in codes if each[1].is_program_code), key=lambda each: not each[1].is_executable)
